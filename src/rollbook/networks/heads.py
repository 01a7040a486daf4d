"""Which head an action space takes."""

from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium import spaces

from rollbook.errors import InputError
from rollbook.networks.choices import Categorical, Distributional, Greedy, MultiCategorical
from rollbook.networks.controls import Deterministic, Gaussian, Squashed

Distribution = Categorical | MultiCategorical | Gaussian
Head = Distribution | Greedy | Distributional | Deterministic | Squashed
KINDS = {kind.__name__: kind for kind in Head.__args__}
Kind = TypeVar("Kind", bound=Head)


def head_for(space: gymnasium.Space[Any]) -> Distribution:
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        sizes, starts = (tuple(each.ravel().tolist()) for each in (space.nvec, space.start))
        return MultiCategorical(tuple(map(int, space.shape)), sizes, starts, str(space.dtype))
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        low, high = (tuple(bound.ravel().tolist()) for bound in (space.low, space.high))
        return Gaussian(tuple(map(int, space.shape)), low, high, str(space.dtype))
    raise InputError(
        f"the action space {space} is not supported; use Discrete, MultiDiscrete, MultiBinary "
        "or a float Box"
    )


def head_of(kind: type[Kind], space: gymnasium.Space[Any], **options: Any) -> Kind:
    """Another kind of head for the same actions."""
    return kind(**vars(head_for(space)), **options)


def head_fits(head: Head, space: gymnasium.Space[Any]) -> bool:
    return vars(head_for(space)).items() <= vars(head).items()
