"""What a TorchRL collector shows of the method and the envs. It never sees the loss."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torchrl import envs

from rollbook.envs.identity import EnvIdentity, Known, identify
from rollbook.integrations.common import BUDGET, arguments_of, layers_of
from rollbook.rollouts.global_rngs import preserved_global_rngs

# The collector's other arguments say where it computes, or how it lays out a batch.
SETTINGS = (
    *("frames_per_batch", "init_random_frames", "max_frames_per_traj", "reset_at_each_iter"),
    *("reset_when_done", "exploration_type", "set_truncated", "split_trajs", "trajs_per_batch"),
    *("num_workers", "update_at_each_batch", "preemptive_threshold"),
)
# The buffers of other transforms hold statistics, which differ by seed.
FIXED_BUFFERS = envs.RewardScaling, envs.RewardClipping, envs.ClipTransform


def describe(collector: Any) -> tuple[dict[str, object], list[EnvIdentity]]:
    """The collector's settings, and its envs."""
    given = arguments_of(collector)
    settings = {name: given[name] for name in SETTINGS if name in given}
    settings |= {"library": "torchrl", "collector": type(collector).__name__}
    settings[BUDGET] = getattr(collector, "total_frames", None)
    if frames := getattr(collector, "requested_frames_per_batch", None):
        settings["frames_per_batch"] = frames  # Under that name, it keeps one env's share.
    settings["postproc"] = _transform(given.get("postproc"))
    if isinstance(policy := given.get("policy"), torch.nn.Module):
        heads = (each for each in policy.modules() if "distribution_class" in vars(each))
        distributions = [[each.distribution_class, each.distribution_kwargs] for each in heads]
        policy = {"layers": layers_of(policy), "distributions": distributions}
    settings["policy"] = policy
    identities: list[EnvIdentity] = []
    # Some envs can be made only where their workers are. Those stay unknown.
    with preserved_global_rngs(), suppress(Exception), ExitStack() as built:
        own = vars(collector).get("env")
        tops = [own] if own is not None else _workers_envs(given, built)
        singles = [each for env in tops for each in _single_envs(env, built)]
        identities = [identify(env, Known(limit=_limit(outer))) for env, outer in singles]
        bases, inner = zip(*(_peeled(env) for env, _ in singles), strict=True)
        stacks = ([*own, *outer] for own, (_, outer) in zip(inner, singles, strict=True))
        transforms = [list(map(_transform, stack)) for stack in stacks]
        same = all(each == transforms[0] for each in transforms)
        settings["transforms"] = transforms[0] if same else transforms
        settings |= {name: vars(bases[0]).get(name) for name in ("frame_skip", "from_pixels")}
        settings["num_envs"] = sum(env.batch_size.numel() for env in tops)
    return settings, list({each.digest: each for each in identities}.values())


def _workers_envs(given: Mapping[str, Any], built: ExitStack) -> list[Any]:
    makers = given.get("create_env_fn", [])
    return _built(makers, given.get("create_env_kwargs") or [{}] * len(makers), built)


def _built(
    makers: Sequence[Callable[..., Any]], options: Sequence[Mapping[str, object]], built: ExitStack
) -> list[Any]:
    """An env for each worker. Theirs are out of reach, so one of each kind is made here."""
    made: dict[tuple[int, str], Any] = {}
    kinds = [(id(make), repr(own)) for make, own in zip(makers, options, strict=True)]
    for kind, make, own in zip(kinds, makers, options, strict=True):
        if isinstance(make, envs.EnvBase):
            made[kind] = make
        elif kind not in made:
            made[kind] = env = make(**own)
            built.callback(env.close, raise_if_closed=False)
    return [made[kind] for kind in kinds]


def _single_envs(env: Any, built: ExitStack) -> Iterator[tuple[Any, list[Any]]]:
    """Each kind of env in a batch, with the transforms that lie over the whole batch."""
    base, transforms = _peeled(env)
    if not isinstance(base, envs.SerialEnv | envs.ParallelEnv):
        yield env, []
        return
    parts = vars(base).get("_envs") or _built(base.create_env_fn, base.create_env_kwargs, built)
    for part in {id(each): each for each in parts}.values():
        for single, outer in _single_envs(part, built):
            yield single, [*outer, *transforms]


def _peeled(env: Any) -> tuple[Any, list[Any]]:
    """The env beneath its transforms, and those from the inside out."""
    if not isinstance(env, envs.TransformedEnv):
        return env, []
    base, inner = _peeled(env.base_env)
    own = env.transform if isinstance(env.transform, envs.Compose) else [env.transform]
    return base, [*inner, *own]


def _limit(transforms: Sequence[Any]) -> int | None:
    counters = (each for each in transforms if isinstance(each, envs.StepCounter))
    return min((each.max_steps for each in counters if each.max_steps), default=None)


def _transform(transform: Any) -> object:
    if not isinstance(transform, torch.nn.Module):
        return transform
    if isinstance(transform, envs.Compose):
        return list(map(_transform, transform))
    found = {name: value for name, value in arguments_of(transform).items() if _is_plain(value)}
    if isinstance(transform, FIXED_BUFFERS):
        found |= {name: value.tolist() for name, value in transform.named_buffers()}
    return {"class": type(transform), **found}


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None) or inspect.isfunction(value)
