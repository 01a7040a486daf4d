"""A quick look at one table of episodes. Figures across runs are `rollbook.compare`'s."""

from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from rollbook.episodes.summary import statistics

MAX_DOTS = 5000
EPISODES_PER_POINT, MAX_POINTS = 10, 100


def plot_episodes(
    steps: NDArray[np.int64],
    values: NDArray[np.float64],
    name: str,
    evaluations: bool,
    ax: Any,
    style: dict[str, Any],
) -> Any:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(7, 3.5), layout="constrained")[1]
    finite = np.isfinite(values)
    steps, values = steps[finite], values[finite]
    if evaluations or not len(steps):  # An evaluation's episodes share their policy's step.
        edges = np.unique(steps, return_index=True)[1]
    else:
        points = np.clip(len(steps) // EPISODES_PER_POINT, 1, MAX_POINTS)
        edges = np.unique(steps.searchsorted(np.linspace(steps[0], steps[-1], points + 1)[:-1]))
    x, y = (
        [row[1] for row in statistics(each, np.append(edges, len(steps)))]
        for each in (steps.astype(np.float64), values)
    )
    (line,) = ax.plot(x, y, **{"marker": "o" if len(x) == 1 else "", "zorder": 3, **style})

    # Every k-th episode would follow one env whenever envs end in step with each other.
    dots = np.random.default_rng(0).choice(len(steps), min(len(steps), MAX_DOTS), replace=False)
    ax.scatter(steps[dots], values[dots], s=6, color=line.get_color(), alpha=0.25, linewidths=0)
    ax.set_xlabel("step")
    ax.set_ylabel(name, parse_math=False)
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    return ax
