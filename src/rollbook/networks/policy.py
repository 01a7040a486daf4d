"""Rollbook's own policies."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rollbook.episodes.devices import to_host
from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.networks import heads
from rollbook.networks.encoder import Encoder, Part
from rollbook.networks.layout import Layout, Params
from rollbook.networks.mlp import MLP
from rollbook.networks.normaliser import Moments, clipped, scale
from rollbook.rollouts.policies import TraceableActor
from rollbook.trees import tree_map


class PolicyParams(NamedTuple):
    weights: Any  # Flat.
    normaliser: Moments | None


@dataclass(frozen=True)
class PolicyNetwork:
    """Observation to action, as pure functions of the parameters. Hashable, for JAX's cache."""

    encoder: Encoder
    body: MLP
    head: heads.Head

    @classmethod
    def of(
        cls,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        hidden: tuple[int, ...],
        activation: str,
    ) -> "PolicyNetwork":
        encoder, head = Encoder.of(observation_space), heads.head_for(action_space)
        return cls(encoder, MLP((encoder.size, *hidden, head.size), activation), head)

    @cached_property
    def layout(self) -> Layout:
        return Layout.of({**self.body.shapes, **self.head.shapes})

    def init(self, rng: np.random.Generator, log_std: float) -> Array:
        # A small last layer starts every action about equally likely.
        params = self.body.init(rng, output_gain=0.01)
        own = {
            name: np.full(shape, log_std, np.float32) for name, shape in self.head.shapes.items()
        }
        return self.layout.pack(params | own)

    def unpack(self, params: PolicyParams) -> Params:
        named = self.layout.unpack(params.weights)
        if params.normaliser is not None:
            named["obs_mean"], named["obs_scale"] = params.normaliser.mean, scale(params.normaliser)
        return named

    def features(self, params: Params, obs: Any, xp: Any) -> Any:
        x = self.encoder(obs, xp)
        if "obs_mean" not in params:
            return x
        return clipped((x - params["obs_mean"]) * params["obs_scale"], xp)

    def sample(
        self, params: Params, obs: Any, state: Any, starts: Any, mask: Any, noise: Any, xp: Any
    ) -> tuple[Any, Any]:
        outputs = self.body(params, self.features(params, obs, xp), xp)
        return self.head.sample(params, outputs, mask, noise, xp), state

    def to_env(self, actions: Any, xp: Any) -> Any:
        return self.head.to_env(actions, xp)

    def check_fits(self, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]) -> None:
        if Encoder.of(observations) != self.encoder:
            shapes = ", ".join(str(part.shape) for part in self.encoder.parts)
            raise InputError(
                f"the policy observes shape {shapes}, but the env gives {observations}"
            )
        if heads.head_for(actions) != self.head:
            raise InputError(f"the policy's actions are {self.head}, but the env takes {actions}")

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "head_kind": type(self.head).__name__}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "PolicyNetwork":
        parts = tuple(Part(**_frozen(part)) for part in data["encoder"]["parts"])
        head = {kind.__name__: kind for kind in heads.Head.__args__}[data["head_kind"]]
        return cls(Encoder(parts), MLP(**_frozen(data["body"])), head(**_frozen(data["head"])))


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@dataclass(eq=False, repr=False)
class Policy(TraceableActor):
    """A trained policy, with its normaliser frozen. Calling it never changes it."""

    program: PolicyNetwork
    params: PolicyParams
    deterministic: bool = True
    rng: np.random.Generator | None = field(default=None)

    def __call__(self, obs: Any, action_mask: Any = None) -> Any:
        """Actions for a batch of observations, or the action for one."""
        batch = self.program.encoder.batch_shape(obs)
        self.rng = self.rng or np.random.default_rng()
        noise = self.noise(self.rng, 1, batch[0] if batch else 1)[0]
        actions, _ = self.sample(obs, None, None, action_mask, noise)
        return self.to_env(actions) if batch else self.to_env(actions)[0]

    def with_mode(self, *, deterministic: bool, seed: int | None = None) -> "Policy":
        """The same weights, taking the likeliest action or sampling. `seed` is for direct calls."""
        rng = None if seed is None else np.random.default_rng(seed)
        return Policy(self.program, self.params, deterministic, rng)

    def features(self, obs: Any) -> Array:
        """What the network sees: observations flattened and normalised, as [batch, features]."""
        return np.asarray(self.program.features(self._on_host, obs, np))

    def noise(self, rng: np.random.Generator, rows: int, num_envs: int) -> Array:
        if self.deterministic:
            return np.zeros((rows, num_envs, self.program.head.size), np.float32)
        return self.program.head.noise(rng, (rows, num_envs))

    def sample(self, obs: Any, state: Any, starts: Any, mask: Any, noise: Any) -> tuple[Any, Any]:
        if type(obs) is not np.ndarray:
            obs = tree_map(to_host, obs)
        return self.program.sample(self._on_host, obs, state, starts, mask, noise, np)

    def to_env(self, actions: Any) -> Any:
        return self.program.head.to_env(actions, np)

    @cached_property
    def _on_host(self) -> Params:
        return self.program.unpack(tree_map(np.asarray, self.params))

    def __repr__(self) -> str:
        mode = "deterministic" if self.deterministic else "stochastic"
        return f"<Policy: {mode}, layers {self.program.body.sizes}>"
