"""Medians with their spread, and the verdict on each target."""

import operator
from statistics import median

from benchmarks.relay.systems import SYSTEMS

PEERS = [name for name, system in SYSTEMS.items() if system.peer]
_COMPARE = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_figures(results):
    for figure, systems in results.items():
        print(f"\n{figure}")
        for name, values in systems.items():
            spread = f"{number(min(values))} to {number(max(values))}"
            print(f"  {name:16}{number(median(values)):>9}  ({spread})")


def targets(results):
    """Each as its title, a function that gives the value from the medians, and the bound."""

    def of(figure, system="stagemesh"):
        return median(results[figure][system])

    def over(figure, system):
        return of(figure) / of(figure, system)

    def over_peers(figure, best=min):
        # With a peer left out there is no knowing which is the best.
        return of(figure) / best(of(figure, peer) for peer in PEERS)

    def beside_bulk(system):
        return of("p99 delay beside 100 MB tensors, ms", system) / of(
            "p99 delay when quiet, ms", system
        )

    hop, crowded_hop = (f"CPU per token and hop, {streams} streams, µs" for streams in (64, 640))
    return [
        ("tokens/s / best peer's", lambda: over_peers("tokens/s", max), ">=", 10),
        ("tokens/s / the ring's", lambda: over("tokens/s", "ring"), ">=", 0.7),
        ("round trip / Triton's", lambda: over("round trip, ms", "triton"), "<=", 1),
        (
            "paced CPU per token / best peer's",
            lambda: over_peers("paced: CPU per token, µs"),
            "<",
            1,
        ),
        ("paced p99 delay / best peer's", lambda: over_peers("paced: p99 delay, ms"), "<", 1),
        ("tensor: Ray Serve's time / ours", lambda: 1 / over("16 MiB tensor, ms", "ray"), ">=", 3),
        ("p99 beside tensors / quiet", lambda: beside_bulk("stagemesh"), "<", 3),
        ("p99 beside tensors / quiet, all gRPC", lambda: beside_bulk("stagemesh-grpc"), "<", 3),
        ("CPU per hop: 640 streams / 64", lambda: of(crowded_hop) / of(hop), "<=", 1.3),
        ("CPU per hop: 10 stages / 3", lambda: of(hop, "stagemesh-10") / of(hop), "<=", 1.3),
        ("coordinator, MB", lambda: of("coordinator, MB"), "<", 100),
        ("worker, MB", lambda: of("largest worker, MB"), "<", 100),
        ("time to ready, s", lambda: of("time to ready, s"), "<=", 2),
    ]


def print_verdicts(results):
    print("\ntargets")
    for title, measured, sign, bound in targets(results):
        try:
            value = measured()
            shown, verdict = number(value), "met" if _COMPARE[sign](value, bound) else "MISSED"
        except KeyError:
            shown, verdict = "", "not measured"
        print(f"  {title:38}{shown:>7} {sign:>3} {bound:<5}{verdict}")
