"""Which env this is, learned from the env itself.

The task is the env at the bottom, its time limit and action repeat, and any wrapper that may change
the score. Wrappers that change only what the agent sees, sends or learns from are its method. Those
that only record, check or batch are neither.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import gymnasium
import numpy as np

from rollbook.digests import (
    JSON,
    code_digest,
    compared_value,
    is_users_class,
    json_digest,
    library_name,
    spelled,
)
from rollbook.envs.arguments import arguments_of, changed_from, effects_of_stepping, is_reached_into
from rollbook.envs.protocol import Envs
from rollbook.envs.subenvs import SubEnvs
from rollbook.envs.wrappers import (
    action_repeat,
    author,
    comes_from,
    is_from_gym,
    is_instance,
    is_neutral,
    is_recorder,
    walk,
)
from rollbook.masking import masked_text
from rollbook.mutations import Effects, functions_in
from rollbook.sources import digest_of
from rollbook.text import listed, printable

Description = dict[str, JSON]
MAX_NAME = 100
BRAX_LIMIT = 1000
# Libraries' wrappers that make no difference, or whose limit or repeat is read by itself.
_IGNORED = {
    *("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo", "Monitor"),
    *("RenderCollection", "HumanRendering", "Autoreset", "AutoResetWrapper", "DictInfoToList"),
    *("TimeLimit", "RepeatAction", "Wrapper", "VectorWrapper", "StepAPICompatibility"),
    *("ArrayConversion", "NumpyToTorch", "JaxToNumpy", "JaxToTorch", "VectorListInfo"),
    *("VecMonitor", "VecCheckNan", "VecVideoRecorder", "VecTransposeImage", "AtariWrapper"),
    *("EpisodeWrapper", "VmapWrapper", "EvalWrapper", "BraxAutoResetWrapper", "LogWrapper"),
    *("OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "CaptureStdoutWrapper"),
    *("aec_to_parallel_wrapper", "parallel_to_aec_wrapper", "SB3VecEnvWrapper", "ConcatVecEnv"),
    *("MarkovVectorEnv", "GymnasiumPufferEnv", "PettingZooPufferEnv", "Serial", "Multiprocessing"),
    *("RslRlVecEnvWrapper", "Sb3VecEnvWrapper", "RSLRLBraxWrapper", "RecordEpisode"),
    *("TimeLimitWrapper", "GymEnv", "GymWrapper", "SerialEnv", "TransformedEnv"),
}
_IGNORED_PACKAGES = "rollbook", "skrl", "shimmy"
_OFTEN_FROM_SOURCE = "isaaclab_rl", "mjlab", "mani_skill", "stable_baselines3", "pufferlib"
_NORMALISERS = {"NormalizeReward", "VecNormalize", "FlattenObservationWrapper", "ObservationNorm"}
_RENAMED = {"FrameStack": "FrameStackObservation", "GrayScaleObservation": "GrayscaleObservation"}
_RENAMED |= {"num_stack": "stack_size", "f": "func"}
# The arguments by which ale-py and EnvPool do what wrappers do elsewhere.
_PREPROCESSING = {
    *("stack_num", "frame_stack", "img_height", "img_width", "grayscale", "gray_scale", "obs_type"),
    *("maxpool", "use_inter_area_resize", "use_fire_reset", "noop_max", "episodic_life"),
    *("life_loss_info", "zero_discount_on_life_loss", "reward_clipping", "reward_clip"),
}
_TASK_KEYS = "id", "class", "code", "arguments", "attributes", "max_episode_steps", "action_repeat"
_TASK_KEYS += ("inner_spaces", "task_wrappers", "made_by")  # type: ignore[assignment]
_REGISTRIES = {
    f"mujoco_playground._src.{suite}": "playground"
    for suite in ("dm_control_suite", "locomotion", "manipulation")
} | {"brax.envs": "brax"}
_NO_EFFECTS = Effects(frozenset(), frozenset(), frozenset())


@dataclass(frozen=True)
class EnvIdentity:
    name: str  # The task's, for people: "CartPole-v1", "Pendulum-v1(g=2)" or "env.py:Ten".
    digest: str  # Equal for the same task under the same wrappers.
    description: Description

    def __hash__(self) -> int:
        return hash(self.digest)

    @classmethod
    def named(cls, name: str) -> "EnvIdentity":
        """For an env of which only a name is known."""
        name = masked_text(name)
        return cls(name, json_digest(name), {"id": name})

    @property
    def task(self) -> str:
        """A digest that is equal wherever scores mean the same, whatever the agent is shown."""
        return str(self.description.get("task", self.digest))

    @property
    def method(self) -> tuple[str, ...]:
        """The wrappers that change only what the agent sees or learns from, innermost first."""
        return tuple(self.description.get("wrappers", ()))

    def difference(self, other: "EnvIdentity") -> str:
        """A phrase that says how this env differs from another, this one's side first."""
        if self.name != other.name:
            return f"the env {self.name}, not {other.name}"
        if self.method != other.method:
            shared = set(self.method) & set(other.method)
            if shared in (set(self.method), set(other.method)):
                shared = set()
            own = ([each for each in env.method if each not in shared] for env in (self, other))
            ours, theirs = (listed(each or ["no wrappers"], len(each) or 1) for each in own)
            return f"{self.name} under {ours}, not {theirs}"
        keys = (k for k in _TASK_KEYS if self.description.get(k) != other.description.get(k))
        words = {"made_by": "code that makes it", "task_wrappers": "wrappers"}
        what = next(keys, "spaces")
        return f"the env {self.name} with other {words.get(what, what).replace('_', ' ')}"


@dataclass(frozen=True)
class Known:
    """What Rollbook knows of an env that it has made, beyond what the env shows."""

    name: str | None = None
    keywords: Mapping[str, object] | None = None  # Of the constructor of the env at the bottom.
    maker: object = None  # The user's function that returned it.
    wrappers: Sequence[object] = ()  # The functions that have wrapped it since.
    params: object = None  # gymnax's.
    limit: int | None = None
    repeat: int = 1
    scored: object = None  # The layer at which the score is taken, if not at a lower one.


def identify(env: object, known: Known | None = None) -> EnvIdentity:
    """For any env that Rollbook tracks or plays, however it is wrapped. It never raises."""
    if issubclass(type(env), Envs) and (found := cast(Envs, env).identity):
        return found
    known = known or Known()
    if type(env) is tuple:  # As `gymnax.make` returns.
        env, known = env[0], dataclasses.replace(known, params=env[1])
    return mixture(map(_finished, _describe(known, env)))


def mixture(members: Iterable[EnvIdentity]) -> EnvIdentity:
    """A batch of envs is known by its distinct members, however many there are of each."""
    parts = (part for each in members for part in _members(each))
    distinct = sorted(
        {each.digest: each for each in parts}.values(), key=lambda e: (e.name, e.digest)
    )
    if len(distinct) == 1:
        return distinct[0]
    tasks = sorted({each.task for each in distinct})
    description = {
        "task": json_digest(tasks) if len(tasks) > 1 else tasks[0],
        "wrappers": sorted({wrapper for each in distinct for wrapper in each.method}),
        "members": [dataclasses.asdict(each) for each in distinct],
    }
    name = listed(dict.fromkeys(each.name for each in distinct), 3)
    return EnvIdentity(name, json_digest([each.digest for each in distinct]), description)


def _members(env: EnvIdentity) -> list[EnvIdentity]:
    return [EnvIdentity(**each) for each in env.description.get("members", ())] or [env]


def _finished(found: Description) -> EnvIdentity:
    shown = dict(found.pop("shown", {}))
    for key, usual in (("max_episode_steps", found.pop("usual_limit", None)), ("action_repeat", 1)):
        shown |= {key: found[key]} if found.get(key) not in (usual, None) else {}
    name = spelled(found.pop("name"), shown)
    for wrapper in found.get("task_wrappers", ()):
        text = wrapper.rpartition("@")[0] if wrapper[-9:-8] == "@" else wrapper
        name += f" + {text.partition('(')[0] if '@' in text else text}"
    found.pop("scored", None)
    found = {key: value for key, value in found.items() if value not in (None, {}, [])}
    if found.get("action_repeat") == 1:
        del found["action_repeat"]
    found["task"] = json_digest([found.get(key) for key in _TASK_KEYS])
    digest = json_digest([found.get(key) for key in ("task", "wrappers", "spaces")])
    name = printable(name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 1]}…")
    return EnvIdentity(name, digest, found)


def _describe(known: Known, env: Any, above: Effects = _NO_EFFECTS) -> list[Description]:
    """One description for each env at the bottom. This also runs in vector envs' workers."""
    try:
        return _describe_stack(env, known, above)
    except Exception:  # noqa: BLE001 - An env's own properties may raise anything.
        with suppress(Exception):
            env = env.unwrapped
        name = known.name or env.__class__.__name__
        return [{"name": name, "class": compared_value(env.__class__)}]


def _describe_stack(env: Any, known: Known, above: Effects) -> list[Description]:
    *wrappers, base = layers = list(_layers(env))
    seen_from = []
    for wrapper in wrappers:
        seen_from.append(above)
        if is_users_class(wrapper.__class__):  # It may write into the env, to randomise it.
            _, others, mentions = effects_of_stepping(wrapper, above.mentions)
            above = Effects(above.own, above.others | others, above.mentions | mentions)
    if (found := _members_of(base, known, above)) is None:
        found = [_describe_base(base, known, above)]
    found = list({json_digest(each): each for each in found}.values()) if found[1:] else found
    for each in found:
        _add_wrappers(each, layers, seen_from, known)
    return found


def _layers(env: Any) -> Iterator[Any]:
    """`walk`, which also goes on where a library keeps the env inside under another name."""
    *wrappers, base = walk(env)
    yield from (*wrappers, base)
    own = getattr(base, "__dict__", {})
    names = [
        *(["aec_env", "par_env"] * comes_from(base, "pettingzoo", "supersuit")),
        *(["base_env", "_env"] * comes_from(base, "torchrl")),
        *(["_env"] * comes_from(base, "gymnax", "rollbook")),
        *(["driver_env"] * ("envs" not in own)),
        "pool",
    ]
    for name in names:
        inner = own.get(name, own.get("_modules", {}).get(name))
        if inner is not base and hasattr(inner, "step") and hasattr(inner, "reset"):
            yield from _layers(inner)
            return


def _members_of(batch: Any, known: Known, above: Effects) -> list[Description] | None:
    """None for an env that is not made of others."""
    own = getattr(batch, "__dict__", {})
    describe = functools.partial(_describe, known, above=above)
    if comes_from(batch, "supersuit", "torchrl", "pufferlib") and (
        envs := own.get("vec_envs") or own.get("_envs") or own.get("envs")
    ):
        return [found for env in envs for found in describe(env)]
    if "num_envs" not in own or (sub_envs := SubEnvs.of(batch)) is None:
        return None
    if not sub_envs.remote:
        return [found for each in sub_envs.call(describe) for found in each]
    if own.get("waiting"):  # SB3's workers owe a step, which a question would get mixed up with.
        return None
    describe = functools.partial(_describe, Known(), above=above)
    return [found for each in sub_envs.call(describe) for found in each]


def _describe_base(env: Any, known: Known, above: Effects) -> Description:
    kind, own = env.__class__, getattr(env, "__dict__", {})
    if comes_from(env, "envpool"):
        return _describe_pool(env, known)
    if is_instance(env, "torchrl", "BatchedEnvBase"):  # Its envs are out of reach, in workers.
        makers = zip(own["create_env_fn"], own["create_env_kwargs"], strict=True)
        made = {json_digest(compared_value(list(each))) for each in makers}
        return {"name": library_name(kind), "made_by": json_digest(sorted(made))}
    spec: Any = own.get("spec")
    if not hasattr(spec, "entry_point") or spec.id.startswith("rllib-"):  # RLlib's ids say nothing.
        spec = None
    declared = known.keywords if spec is None else getattr(spec, "kwargs", None)
    arguments = arguments_of(env, above, declared)
    given, code = arguments.given, code_digest(kind) if is_users_class(kind) else None
    if known.params is not None or (comes_from(env, "gymnax") and hasattr(kind, "default_params")):
        usual = vars(env.default_params)
        given |= changed_from(usual, usual if known.params is None else vars(known.params))
    name = known.name if spec is None else spec.id
    if code is None and spec is None:
        name, spec = name or _library_name(env), None if name else _registered(kind, given)
        name = spec.id if spec else name
    spec = gymnasium.registry.get(name or "", spec)
    registered = changed_from({}, getattr(spec, "kwargs", {}))
    limit = given.pop("max_episode_steps", None) if "num_envs" in own else None
    if "num_envs" in own and "max_episode_steps" in own:  # Gymnasium's own vector envs.
        limit = own["max_episode_steps"]
    found: Description = {
        "name": name or _class_name(kind),
        "shown": {
            key: value
            for key, value in given.items()
            if registered.get(key, ...) != value and key not in arguments.inherited
        },
        "attributes": arguments.derived,
        "max_episode_steps": limit,
        "usual_limit": getattr(spec, "max_episode_steps", None) or _library_limit(env),
        "spaces": _spaces(env, bounds=False),
    }
    if code:
        found |= {"code": code.digest, "inner_spaces": _spaces(env, bounds=True)}
    elif spec:
        taken = changed_from({}, {key: (declared or spec.kwargs).get(key) for key in registered})
        found, given = found | {"id": spec.id}, taken | given
    else:
        found["class"] = f"{kind.__module__}.{kind.__qualname__}"
    # What the env cannot show of how it was made, the function that made it can.
    maker = code_digest(known.maker) if known.maker else None
    if maker and (arguments.unknown or is_reached_into(env, maker.mentions)):
        found["made_by"] = maker.digest
    return _with_arguments(found, given, preprocesses=comes_from(env, "ale_py"))


def _with_arguments(found: Description, given: Description, *, preprocesses: bool) -> Description:
    method = {key: given.pop(key) for key in sorted(given.keys() & _PREPROCESSING) if preprocesses}
    shown = {key: value for key, value in found["shown"].items() if key not in method}
    wrappers = [f"{key}={value!r}" for key, value in method.items()]
    return found | {"arguments": given, "shown": shown, "wrappers": wrappers}


def _describe_pool(pool: Any, known: Known) -> Description:
    """EnvPool's envs know their options but not their names, so the nearest name is looked up."""
    config, kind = dict(pool.config), type(pool.spec)
    usual = dict(zip(kind._config_keys, kind._default_config_values, strict=True))
    specs = sys.modules["envpool.registration"].registry.specs
    options = {name: usual | spec[2] for name, spec in specs.items() if spec[1] == kind.__name__}
    distances = {name: changed_from(each, config) for name, each in options.items()}
    newest_first = list(distances)[::-1]
    ranked = sorted(newest_first, key=lambda each: (len(distances[each]), each.count("/")))
    given_name = (known.name or "").removeprefix("envpool/")
    name = given_name if given_name in distances else next(iter(ranked), kind.__name__)
    given, shown = changed_from(usual, config), distances.get(name, {})
    given.pop("max_episode_steps", None)
    found = {
        "name": f"envpool/{name}",
        "class": f"envpool.{kind.__name__}",
        "shown": shown,
        "max_episode_steps": config["max_episode_steps"],
        "usual_limit": config["max_episode_steps"],
    }
    return _with_arguments(found, given, preprocesses=True)


def _registered(kind: type, given: Description) -> Any:
    """The newest of Gymnasium's ids that makes this class with these arguments."""
    path = f"{kind.__module__}:{kind.__name__}"
    specs = [
        spec
        for spec in gymnasium.registry.values()
        if path in (spec.entry_point, spec.vector_entry_point)
        and all(given.get(key) == value for key, value in changed_from({}, spec.kwargs).items())
    ]
    return max(specs, key=lambda spec: (len(spec.kwargs), spec.version or 0), default=None)


def _library_name(env: Any) -> str | None:
    if comes_from(env, "gymnax"):
        return f"gymnax/{env.name}"
    if comes_from(env, "pettingzoo"):
        return getattr(env, "metadata", {}).get("name")
    names = [
        f"{family}/{name}"
        for module, family in _REGISTRIES.items()
        for name, make in getattr(sys.modules.get(module), "_envs", {}).items()
        if getattr(make, "func", make) is env.__class__
    ]
    return names[0] if len(names) == 1 else None


def _library_limit(env: Any) -> int | None:
    if comes_from(env, "mujoco_playground"):
        return int(env._config.get("episode_length", BRAX_LIMIT))
    return BRAX_LIMIT if comes_from(env, "brax") else None


def _class_name(kind: type) -> str:
    if not is_users_class(kind):
        return library_name(kind)
    # A Ray worker has the class without its module.
    methods = (each for member in vars(kind).values() for each in functions_in(member))
    files = (each.__globals__.get("__file__") for each in methods)
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or next(files, None)
    in_script = kind.__module__ in ("__main__", "__mp_main__")
    return f"{Path(file).name}:{kind.__name__}" if file and not in_script else kind.__name__


def _add_wrappers(
    found: Description, layers: list[Any], seen_from: list[Effects], known: Known
) -> None:
    limits = [found.get("max_episode_steps"), known.limit]
    repeats = [found.get("action_repeat", 1), known.repeat, action_repeat(layers[0]) or 1]
    scored = found.get("scored") or layers[-1] is known.scored
    for wrapper, above in reversed(list(zip(layers, seen_from, strict=False))):
        own = getattr(wrapper, "__dict__", {})
        limits.append(own.get("_max_episode_steps"))
        if is_instance(wrapper, "brax", "EpisodeWrapper"):
            limits.append(wrapper.episode_length)
            repeats.append(wrapper.action_repeat)
        repeats.append(own.get("repeat", 1) if comes_from(wrapper, "rollbook") else 1)
        for part in _transforms(wrapper) or [wrapper]:
            limits.append(part.max_steps if is_instance(part, "torchrl", "StepCounter") else None)
            if not _is_ignored(part):
                key = "wrappers" if scored or _keeps_the_score(part) else "task_wrappers"
                found[key] = [*found.get(key, ()), _describe_wrapper(part, above, known)]
                found["spaces"] = _spaces(part, bounds=False) or found.get("spaces")
        is_tap = wrapper.__class__.__name__ == "_Tap" and comes_from(wrapper, "rollbook")
        scored = scored or is_tap or is_recorder(wrapper) or wrapper is known.scored
    found["scored"] = bool(scored)
    found["max_episode_steps"] = min((int(each) for each in limits if each), default=None)
    found["action_repeat"] = math.prod(map(int, repeats))


def _transforms(wrapper: Any) -> list[Any]:
    """TorchRL has one wrapper, which holds a list of transforms."""
    if not is_instance(wrapper, "torchrl", "TransformedEnv"):
        return []
    return list(getattr(wrapper.transform, "transforms", [wrapper.transform]))


def _is_ignored(wrapper: object) -> bool:
    kind = wrapper.__class__
    package, name = kind.__module__.partition(".")[0], kind.__name__.removesuffix("V0")
    if package == "torchrl" and name in (
        "StepCounter",
        "RewardSum",
        "InitTracker",
        "DoubleToFloat",
    ):
        return True
    is_librarys = package in _OFTEN_FROM_SOURCE or not is_users_class(kind)
    return package in _IGNORED_PACKAGES or (name in _IGNORED and is_librarys)


def _keeps_the_score(wrapper: object) -> bool:
    kind = wrapper.__class__
    if kind.__name__ in _NORMALISERS and not is_users_class(kind):
        return True
    if comes_from(wrapper, "torchrl"):
        return "reward" not in str(getattr(wrapper, "in_keys", "reward")) and not is_users_class(
            kind
        )
    return is_neutral(wrapper) and author(wrapper, "step")[1] != "StickyAction"


def _describe_wrapper(wrapper: object, above: Effects, known: Known) -> str:
    if is_from_gym(wrapper, "VectorWrapper"):  # Some only apply a single env's wrapper.
        wrapper = vars(wrapper).get("wrapper", wrapper)
    kind = wrapper.__class__
    arguments, code = arguments_of(wrapper, above, None), code_digest(kind)
    given = {_RENAMED.get(key, key): value for key, value in arguments.given.items()}
    # A wrapper's space follows from its function, and only newer versions ask for it.
    given = {key: given[key] for key in sorted(given) if not key.endswith("_space")}
    text = spelled(_RENAMED.get(kind.__name__, kind.__name__), given)
    if code is None and not (
        arguments.derived or (arguments.unknown and (known.maker or known.wrappers))
    ):
        return text
    origin = compared_value([known.maker, *known.wrappers]) if arguments.unknown else None
    return f"{text}@{json_digest([code and code.digest, arguments.derived, origin])[:8]}"


def _spaces(env: Any, *, bounds: bool) -> list[JSON] | None:
    """Libraries change the bounds of their own envs' spaces between versions."""
    names = "observation_space", "action_space"
    with suppress(Exception):
        single = "single_action_space" in vars(env) or hasattr(env.__class__, "single_action_space")
        spaces = [getattr(env, f"single_{name}" if single else name) for name in names]
        return None if any(map(callable, spaces)) else [_space(each, bounds) for each in spaces]
    return None


def _space(space: Any, bounds: bool) -> JSON:
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        return {str(key): _space(each, bounds) for key, each in parts.items()}
    if parts is not None:
        return [_space(each, bounds) for each in parts]
    size = getattr(space, "n", getattr(space, "nvec", space.shape or ()))
    text = f"{type(space).__name__}{np.ravel(size).tolist()}"
    if bounds and hasattr(space, "low"):
        edges = np.stack([space.low, space.high]).astype(np.float64)
        text += f"@{digest_of(edges.tobytes())[:8]}"
    return text
