"""Sinks by name."""

from collections.abc import Callable, Iterable
from functools import partial

from rollbook.errors import InputError, unknown
from rollbook.sinks.background import Background, bare
from rollbook.sinks.csv import CsvSink, MonitorSink
from rollbook.sinks.mlflow import MlflowSink
from rollbook.sinks.update import Sink
from rollbook.sinks.wandb import WandbSink, syncs_tensorboard

NAMED: dict[str, Callable[[], Sink]] = {
    "csv": CsvSink,
    "monitor": MonitorSink,
    "wandb": WandbSink,
    "wandb:episodes": partial(WandbSink, episodes=True),
    "mlflow": MlflowSink,
    "mlflow:episodes": partial(MlflowSink, episodes=True),
}


def chosen_sinks(sinks: Iterable[Sink | str] | str) -> list[Sink]:
    """Each in a thread of its own."""
    chosen: list[Sink] = []
    for sink in [sinks] if isinstance(sinks, str) else sinks:
        if isinstance(sink, str):
            if sink.lower() not in NAMED:
                raise unknown("sink", sink, NAMED)
            sink = NAMED[sink.lower()]()
        if not (hasattr(sink, "write") and hasattr(sink, "close")):
            raise InputError(f"a sink is a name, or has write(update) and close(); not {sink!r}")
        chosen.append(sink if isinstance(sink, Background) else Background(sink))
    return chosen


def with_implied_sinks(sinks: list[Sink]) -> list[Sink]:
    """With W&B as well, if the script has asked W&B to sync its TensorBoard files."""
    has_wandb = any(isinstance(bare(each), WandbSink) for each in sinks)
    return sinks + chosen_sinks("wandb") if syncs_tensorboard() and not has_wandb else sinks
