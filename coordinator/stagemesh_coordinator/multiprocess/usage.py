"""The standard `process_` metrics of a coordinator's processes, each under the label `process`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from prometheus_client import Metric, ProcessCollector
from prometheus_client.registry import Collector


class Usage(Collector):
    def __init__(self, pids: Callable[[], dict[str, int]]) -> None:
        """`pids` gives the living processes, by their labels."""
        self._pids = pids
        # By label and pid. A replacement's CPU time carries on from that of the dead.
        self._cpu_seconds: defaultdict[str, dict[int, float]] = defaultdict(dict)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for label, pid in self._pids().items():
            for metric in ProcessCollector(pid=pid.__int__, registry=None).collect():
                if metric.name not in families:
                    families[metric.name] = Metric(metric.name, metric.documentation, metric.type)
                (sample,) = metric.samples
                if metric.type == "counter":
                    self._cpu_seconds[label][pid] = sample.value
                else:
                    families[metric.name].add_sample(sample.name, {"process": label}, sample.value)
        for family in families.values():
            for label, seconds in self._cpu_seconds.items() if family.type == "counter" else ():
                family.add_sample(f"{family.name}_total", {"process": label}, sum(seconds.values()))
            yield family
