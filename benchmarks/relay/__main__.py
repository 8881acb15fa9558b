"""The relay workload on stagemesh, a bare gRPC ring, Triton, Ray Serve and SGLang-Omni.

    make peers                    # once: a virtual environment for each peer
    python -m benchmarks.relay
    python -m benchmarks.relay --systems stagemesh triton --measures round_trip --rounds 20

Systems take turns within each round. stagemesh-grpc has STAGEMESH_SAME_HOST=0, as between hosts,
and stagemesh-10 has ten stages. CPU is that of all of a system's processes, its client included.
Needs Linux, and for the peers `unshare` and `ip`.
"""

import argparse
import contextlib
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.relay import chart, report
from benchmarks.relay.systems import ROOT, SYSTEMS, Running, python_of
from benchmarks.relay.workload import MEASURES

OUT = ROOT / "out/relay"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def stop(*_):
    """Unwinds, undisturbed by further signals, so that no paused peer is left behind."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    sys.exit("stopping")


def run(names, measures, rounds):
    """Each figure's values, by system."""
    results = defaultdict(lambda: defaultdict(list))
    with contextlib.ExitStack() as stack:
        systems = []
        for name in names:
            print(f"starting {name}", file=sys.stderr)
            systems.append(stack.enter_context(contextlib.closing(Running(name, OUT))))
            systems[-1].answer()
        for number in range(1, rounds + 1):
            for measure in measures:
                for each in systems:
                    if measure in each.system.measures:
                        print(f"{number}/{rounds} {measure}: {each.name}", file=sys.stderr)
                        for figure, value in each.measure(measure).items():
                            results[figure][each.name].append(value)
    return {figure: dict(values) for figure, values in results.items()}


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.relay",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    for flag, known in (("--systems", list(SYSTEMS)), ("--measures", list(MEASURES))):
        parser.add_argument(
            flag, nargs="+", choices=known, default=known, metavar="NAME", help=" ".join(known)
        )
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument(
        "--chart", type=Path, default=OUT / "chart.svg", help="default: %(default)s"
    )
    args = parser.parse_args()
    names = [n for n in SYSTEMS if n in args.systems and {*SYSTEMS[n].measures} & {*args.measures}]
    if not names or args.rounds < 1:
        parser.error("that leaves nothing to measure")
    if missing := [name for name in names if not python_of(name).exists()]:
        parser.error(f"not installed: {', '.join(missing)}; run `make peers`, or choose --systems")
    for folder in (OUT, args.chart.parent):
        folder.mkdir(parents=True, exist_ok=True)
    for number in STOP_SIGNALS:
        signal.signal(number, stop)

    began = time.monotonic()
    results = run(names, args.measures, args.rounds)
    report.print_figures(results)
    report.print_verdicts(results)
    if svg := chart.draw(results):
        args.chart.write_text(svg)
        print(f"\nchart: {args.chart}")
    print(f"took {time.monotonic() - began:.0f} s")


main()
