"""Drawing each scaler's replicas over the load."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from slicewise.simulation.fluid import Result, Setting

_BLOCKS = " ▁▂▃▄▅▆▇█"


def _means(values: Sequence[float], count: int) -> list[float]:
    edges = np.linspace(0, len(values), min(count, len(values)) + 1).astype(int)
    return [float(mean) for mean in np.add.reduceat(values, edges[:-1]) / np.diff(edges)]


def sparklines(series: Mapping[str, Sequence[float]], width: int) -> dict[str, str]:
    """All on one scale."""
    means = {name: _means(values, width) for name, values in series.items()}
    top = max(map(max, means.values())) or 1
    return {name: "".join(_BLOCKS[int(np.ceil(8 * each / top))] for each in values) for name, values in means.items()}


def draw(results: Mapping[str, Result], setting: Setting, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.1 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, (name, result) in zip(panels, results.items(), strict=True):
        past = result.history
        load, missed = (np.array(_means(each, 1500)) / setting.capacity for each in (past.arrivals, past.missed))
        unit, label = (3600, "hours") if len(past.arrivals) > 3 * 3600 else (60, "minutes")
        times = np.linspace(0, len(past.arrivals) / unit, len(load))
        axes.fill_between(times, load, color="0.8", linewidth=0, label="load, in replicas")
        axes.fill_between(times, load - missed, load, color="tab:red", linewidth=0, label="missed")
        axes.plot(times, _means(past.replicas, 1500), drawstyle="steps-mid", linewidth=1, label="replicas")
        axes.axvspan(0, setting.warm_up / unit, color="tab:orange", alpha=0.12, linewidth=0, label="not scored")
        axes.set_title(
            f"{name}: {result.missed_share:.2%} missed, {result.replica_hours:,.1f} replica-hours", loc="left"
        )
        axes.margins(x=0)
    panels[-1].set(xlabel=label, ylim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)
