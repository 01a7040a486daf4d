"""One run for each seed of a loop that was vmapped over seeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollbook.envs.raw import RawStep
from rollbook.errors import InputError
from rollbook.runs.blocks import as_block
from rollbook.runs.folder import PathLike, RunFolder
from rollbook.runs.run import Run


def record_seeds(
    folder: PathLike,
    rewards: Any,
    terminated: Any = None,
    truncated: Any = None,
    *,
    seeds: Sequence[int] | None = None,
    config: Mapping[str, Any] | None = None,
    autoreset: str = "same_step",
) -> list[Path]:
    """Write `folder/seed-N` from [seed, time, env] or [seed, iteration, time, env] arrays."""
    block = as_block(rewards, terminated, truncated)
    shape = block.rewards.shape
    if len(shape) not in (3, 4) or any(array.shape != shape for array in block):
        shapes = [array.shape for array in block[:3]]
        raise InputError(
            f"record_seeds() takes [seed, (iteration,) time, env] arrays, not {shapes}"
        )
    seeds = range(shape[0]) if seeds is None else [int(seed) for seed in seeds]
    if len(set(seeds)) != len(seeds) or len(seeds) != shape[0]:
        raise InputError(f"seeds must name each of the {shape[0]} seeds once, not {seeds}")
    paths = [Path(folder, f"seed-{seed}") for seed in seeds]
    for path in paths:
        RunFolder(path).check_unused()
    for index, (seed, path) in enumerate(zip(seeds, paths, strict=True)):
        with Run(path, {**(config or {}), "seed": seed}) as run:
            for arrays in zip(*(a[index].reshape(-1, *shape[-2:]) for a in block), strict=True):
                run.record(RawStep(*arrays), autoreset=autoreset)
                run.mark_iteration()
    return paths
