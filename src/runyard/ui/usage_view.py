"""A run's use of CPU, memory and GPU, as charts over its running time."""

import itertools
from collections.abc import Callable

from runyard.store.status import Summary
from runyard.store.usage import Usage, run_usage
from runyard.ui.chart import Chart, Curves, Entry, Line, Trace

_GIB = 2**30
_MOST_NODES = 32
_MEASURES: dict[str, Callable[[Usage], float | None]] = {
    "CPU, busy cores": lambda usage: usage.cpus,
    "Memory, GiB": lambda usage: usage.memory / _GIB,
    "GPU, percent busy": lambda usage: usage.gpu_percent,
    "GPU memory, GiB": lambda usage: usage.gpu_memory and usage.gpu_memory / _GIB,
}


def usage_curves(summary: Summary) -> Curves:
    """A line for each node."""
    run, count = summary.run, summary.record.job.resources.nodes
    nodes = [run_usage(run, node) for node in range(min(count, _MOST_NODES))]
    charts = []
    for name, measure in _MEASURES.items():
        lines = [Line(entry=node, trace=_trace(samples, measure)) for node, samples in enumerate(nodes)]
        if drawn := [line for line in lines if line.trace.x]:
            charts.append(Chart(name, drawn))
    return Curves(
        axis="time",
        legend=[Entry(f"node {node}", [run.id]) for node in range(len(nodes))],
        charts=charts,
        metrics=[chart.metric for chart in charts],
        notes=[f"Only the first {_MOST_NODES} of {count} nodes are drawn."] * (count > _MOST_NODES),
        has_seeds=False,
        live=False,
    )


def _trace(samples: list[Usage], measure: Callable[[Usage], float | None]) -> Trace:
    times = itertools.accumulate(sample.seconds for sample in samples)
    points = [(time, y) for time, y in zip(times, map(measure, samples), strict=True) if y is not None]
    return Trace([time for time, _ in points], [y for _, y in points])
