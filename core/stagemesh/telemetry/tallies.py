"""Counters and histograms for one thread, which prometheus-client reads when it is scraped.

Its own take a lock and walk their buckets, and a request makes some twenty updates.
"""

from __future__ import annotations

import itertools
import operator
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

Labels = tuple[str, ...]


class Tally(Collector):
    """A counter: `tally.totals[labels] += amount`."""

    def __init__(self, name: str, text: str, labels: Labels) -> None:
        self._name, self._text, self._labels = name, text, labels
        self.totals: defaultdict[Labels, float] = defaultdict(float)

    def hand_over(self) -> dict[Labels, float]:
        """What has been counted since the last time, for another process to `take_over`."""
        counted = {labels: total for labels, total in self.totals.items() if total}
        self.totals.update(dict.fromkeys(counted, 0.0))
        return counted

    def take_over(self, counted: dict[Labels, float]) -> None:
        for labels, total in counted.items():
            self.totals[labels] += total

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._text, labels=self._labels)
        for labels, total in self.totals.items():
            family.add_metric(labels, total)
        yield family


class Distribution(Collector):
    """A histogram. `bounds` are the buckets' upper ends, in ascending order."""

    def __init__(self, name: str, text: str, labels: Labels, bounds: Sequence[float]) -> None:
        self._name, self._text, self._labels = name, text, labels
        self._bounds = (*bounds, float("inf"))
        # A count for each bucket, and then the sum.
        self._series: dict[Labels, list[float]] = {}

    def declare(self, labels: Labels = ()) -> list[float]:
        return self._series.setdefault(labels, [0.0] * (len(self._bounds) + 1))

    def observe(self, value: float, labels: Labels = ()) -> None:
        series = self._series.get(labels) or self.declare(labels)
        series[bisect_left(self._bounds, value)] += 1
        series[-1] += value

    def hand_over(self) -> dict[Labels, list[float]]:
        """What has been counted since the last time, for another process to `take_over`."""
        counted = {labels: series[:] for labels, series in self._series.items() if any(series)}
        for labels, series in counted.items():
            self._series[labels][:] = [0.0] * len(series)
        return counted

    def take_over(self, counted: dict[Labels, list[float]]) -> None:
        for labels, more in counted.items():
            series = self.declare(labels)
            series[:] = map(operator.add, series, more)

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        names = list(map(floatToGoString, self._bounds))
        for labels, (*counts, total) in self._series.items():
            buckets = list(zip(names, itertools.accumulate(counts), strict=True))
            family.add_metric(labels, buckets, total)
        yield family
