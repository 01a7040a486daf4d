"""Keeping an evaluation apart from the global random generators of NumPy, `random` and torch."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from rollbook.envs.protocol import MAX_SEED, first_seed


@contextmanager
def preserved_global_rngs(seed: int | None = None) -> Iterator[None]:
    """Put the global generators back afterwards, whatever an env seeds or draws in the meantime.

    With a `seed`, they also branch off on entry, each by that seed and its own state. The draws
    inside then differ from those of another seed, and from those that the caller makes next.
    """
    torch = sys.modules.get("torch")
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))  # noqa: NPY002
        if torch:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch and torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        if seed is not None:
            random.seed(first_seed(seed, random.randrange(MAX_SEED)))
            np.random.seed(first_seed(seed, np.random.randint(MAX_SEED)))  # noqa: NPY002
        if seed is not None and torch:
            branch = first_seed(seed, int(torch.randint(MAX_SEED, (), device="cpu")))
            torch.default_generator.manual_seed(branch)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed_all(branch)
        yield
