"""One run's learning curve, in the terminal."""

import numpy as np

from rollbook.analysis.configs import origin_of
from rollbook.analysis.loading import smoothed_means
from rollbook.episodes.table import Episodes
from rollbook.runs.read import RunData
from rollbook.sinks.curve import Curve

WIDTH, HEIGHT = 60, 8


def sketch(data: RunData, episodes: Episodes, window: Episodes, window_name: str) -> list[str]:
    """A heading, the bars, and an axis on which the window is marked. No lines for no curve."""
    origin, shaped = origin_of(data.config), "shaped " * data.state.shaped
    if origin.curve:
        steps, means = smoothed_means(data, origin.curve)
        what = f"smoothed means of {shaped}return as logged, not episodes"
    else:
        steps, what = episodes.steps, f"mean {shaped}return"
    if not len(steps):
        return []
    end = max(data.state.step, int(steps[-1]) + (not origin.curve), 1)
    span, curve = -(-end // WIDTH), Curve(end, WIDTH)
    if origin.curve:
        # Each bar is read off the logged line, so that no mean of means is taken.
        bars = np.unique((steps // span).clip(max=WIDTH - 1))
        places = np.arange(bars[0], bars[-1] + 1) * span
        heights = np.interp(places + span / 2, steps, means)
        curve.add(Episodes({"step": places, "episode_return": heights}))
    else:
        curve.add(episodes)

    lines, axis = curve.lines(HEIGHT), ["─"] * -(-end // span)
    if len(window):
        first, last = window.steps[[0, -1]] // span
        axis[first : last + 1] = "━" * (last + 1 - first)
    steps_name = "approximate " * origin.approximate_steps + "steps"
    unit = "episodes" if data.counts_episodes else steps_name
    return [
        f"{what}, {unit} 0 to {end:,}",
        *lines,
        f"{' ' * lines[0].index('│')}└{''.join(axis)}" + f"  ━ {window_name}" * bool(len(window)),
    ]
