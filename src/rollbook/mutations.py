"""Which variables and attributes are state, as opposed to settings, going by the code."""

import re
from types import CodeType

_SEED = re.compile(r"_*((env|random|np|numpy|torch|base|global|run)_)?(seeds?|rng)|np_random", re.I)


def is_seed(name: str) -> bool:
    return bool(_SEED.fullmatch(name))


def attributes_changed(kind: type) -> frozenset[str]:
    return frozenset()


def names_changed(code: CodeType, but: str = "") -> frozenset[str]:
    return frozenset()


def unstable_globals(code: CodeType) -> frozenset[str]:
    return frozenset()
