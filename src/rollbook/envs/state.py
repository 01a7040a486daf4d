"""What envs remember from one episode to the next: saving it, and noticing when it is lost.

An env or a wrapper offers its state with `state_dict()` and `load_state_dict(state)`. Of those
that do not, only checksums of their attributes are kept, to compare after a resume.
"""

import random
import warnings
import zlib
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import islice
from types import SimpleNamespace
from typing import NamedTuple

import gymnasium
import numpy as np

from rollbook.envs.config import errors_explained
from rollbook.envs.wrappers import is_instance, walk_with_sub_envs
from rollbook.sources import is_users_module

State = dict[str, object]  # By layer.
UNSAVED = {"unsaved": None}

_MOMENTS = "mean", "var", "count"
_RETURNS = (*(f"return_rms.{name}" for name in _MOMENTS), "_update_running_mean")
# What libraries' wrappers keep across resets, by (package, class). Names differ between versions.
_KNOWN_STATE = {
    ("gymnasium", "NormalizeReward"): (
        *_RETURNS,
        "discounted_reward",
        "accumulated_reward",
        "returns",
    ),
    ("gymnasium", "MaxAndSkipObservation"): ("_obs_buffer",),
    ("stable_baselines3", "MaxAndSkipEnv"): ("_obs_buffer",),
    ("stable_baselines3", "VecNormalize"): (*(f"ret_rms.{name}" for name in _MOMENTS), "returns"),
}
# Beyond that, these libraries' classes remember nothing that changes an episode.
_LIBRARIES = {"gymnasium", "gym", "stable_baselines3", "rollbook"}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
MAX_DEPTH = 4
MAX_ITEMS = 10_000  # Of one attribute.
MAX_BYTES, SAMPLES = 1 << 22, 4096  # A larger array is sampled.


class EnvState:
    """The state that one env and its wrappers offer. It is false if they offer none."""

    def __init__(self, env: object):
        self._layers: dict[str, _Stateful] = {}
        seen = Counter[str]()
        for layer in walk_with_sub_envs(env):
            if stateful := _Stateful.of(layer):
                seen[name := type(layer).__name__] += 1
                self._layers[name if seen[name] == 1 else f"{name} {seen[name]}"] = stateful

    def __bool__(self) -> bool:
        return bool(self._layers)

    def save(self, *, warn: bool = False) -> State:
        """A copy, which holds only what JSON holds, and arrays."""
        state: State = {}
        for name, layer in self._layers.items():
            try:
                state[name] = _encoded(layer.get())
            except Exception as error:  # noqa: BLE001 - This must cost exactness, not the run.
                state[name] = UNSAVED
                if warn:
                    kind = name.partition(" ")[0]
                    message = f"the state of {kind} is not saved, so a resume loses it: {error}"
                    warnings.warn(message, stacklevel=1)
        return state

    def load(self, state: State | None) -> None:
        for name, saved in (state or {}).items():
            if name in self._layers and saved != UNSAVED:
                with errors_explained(f"cannot load the state of {name}"):
                    self._layers[name].set(_decoded(saved))


class _Stateful(NamedTuple):
    layer: object
    paths: Sequence[str] | None  # A known wrapper's attributes, or None where it has the methods.

    @classmethod
    def of(cls, layer: object) -> "_Stateful | None":
        # On the class, since old wrappers pass on the attributes of what they wrap.
        if all(hasattr(type(layer), name) for name in ("state_dict", "load_state_dict")):
            return cls(layer, None)
        for known, paths in _KNOWN_STATE.items():
            if is_instance(layer, *known):
                return cls(layer, [path for path in paths if path.split(".")[0] in vars(layer)])
        return None

    def get(self) -> object:
        if self.paths is None:
            return self.layer.state_dict()  # type: ignore[attr-defined]
        return {path: reduce(getattr, path.split("."), self.layer) for path in self.paths}

    def set(self, state: object) -> None:
        if self.paths is None:
            self.layer.load_state_dict(state)  # type: ignore[attr-defined]
            return
        assert isinstance(state, dict)
        for path in state.keys() & self.paths:
            *owners, name = path.split(".")
            setattr(reduce(getattr, owners, self.layer), name, state[path])


def _encoded(value: object) -> object:
    """Tagged, so that a list does not come back as a tuple, nor the key 1 as "1"."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return {"array" if isinstance(value, np.ndarray) else "scalar": np.array(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[_encoded(key), _encoded(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": np.frombuffer(value, np.uint8)}
    if isinstance(value, deque):
        return {"deque": list(map(_encoded, value)), "maxlen": value.maxlen}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {name: list(map(_encoded, value))}
    raise TypeError(
        f"state_dict() must give plain data and NumPy arrays, not a {type(value).__name__}"
    )


def _decoded(value: object) -> object:
    if not isinstance(value, dict):
        return value
    tag, content = next(iter(value.items()))
    match tag:
        case "array":
            return np.array(content)
        case "scalar":
            return content[()]
        case "bytes":
            return content.tobytes()
        case "dict":
            return {_decoded(key): _decoded(item) for key, item in content}
        case "deque":
            return deque(map(_decoded, content), value["maxlen"])
    return _COLLECTIONS[tag](map(_decoded, content))


class Attributes:
    """Sees which of some new envs' attributes change as they are played.

    One that never does, such as the name of a temporary file, is not something that they remember.
    """

    def __init__(self, envs: Sequence[object]):
        self._envs = envs
        self._first = list(map(_checksums, envs))

    def changed(self, indices: Iterable[int] = ()) -> dict[str, int]:
        """For each `Class.attribute`, one checksum over these envs, or by default over all."""
        found: dict[str, int] = {}
        for index in list(indices) or range(len(self._envs)):
            for name, checksum in (
                _checksums(self._envs[index]).items() - self._first[index].items()
            ):
                found[name] = zlib.crc32(b"%d %d" % (index, checksum), found.get(name, 0))
        return found


def _checksums(env: object) -> dict[str, int]:
    checksums: dict[str, int] = {}
    for layer in walk_with_sub_envs(env):
        if _package(layer) in _LIBRARIES:
            continue
        for attribute, value in list(getattr(layer, "__dict__", {}).items()):
            if attribute == "_np_random_seed":  # Gymnasium's note of the last seed that was given.
                continue
            name = f"{type(layer).__name__}.{attribute}"
            for part in islice(_contents(value, _package(layer), MAX_DEPTH), MAX_ITEMS):
                checksums[name] = zlib.crc32(part, checksums.get(name, 0))
    return checksums


def _contents(value: object, package: str, depth: int) -> Iterator[bytes]:
    """What a value holds. Other libraries' objects, such as windows and engines, are left shut."""
    inner: Iterable[object] = ()
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | float | str | bytes):
        yield ascii(value).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        whole = value.nbytes <= MAX_BYTES
        yield (value if whole else value.flat[:: 1 + value.size // SAMPLES]).tobytes()
    elif isinstance(value, np.random.Generator):
        yield ascii(value.bit_generator.state).encode()
    elif isinstance(value, np.random.RandomState):
        yield from _contents(value.get_state(), package, 1)
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield ascii(value.getstate()).encode()
    elif isinstance(value, dict | list | tuple | deque | set | frozenset):
        yield b"%d" % len(value)
        if not isinstance(value, set | frozenset):  # Their order differs between processes.
            inner = value.values() if isinstance(value, dict) else value
    elif _is_helper(value, package):
        inner = getattr(value, "__dict__", {}).values()
    for item in list(islice(inner, MAX_ITEMS if depth else 0)):  # A thread may be adding to it.
        yield from _contents(item, package, depth - 1)


def _is_helper(value: object, package: str) -> bool:
    """Whether this is an object in which the env's author may keep something."""
    if isinstance(value, gymnasium.Env | gymnasium.Space | type):
        return False
    if isinstance(value, SimpleNamespace) or is_instance(value, "gymnasium", "RunningMeanStd"):
        return True
    return _package(value) == package or is_users_module(type(value).__module__)


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]
