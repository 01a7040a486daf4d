"""Rollbook's own policies."""

import warnings
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rollbook.envs.batching import action_mask_in
from rollbook.episodes.devices import to_host
from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.networks import heads
from rollbook.networks.cnn import CNN
from rollbook.networks.controls import Controls
from rollbook.networks.custom import Custom
from rollbook.networks.encoder import Encoder, Features, Part
from rollbook.networks.layout import Layout, Params
from rollbook.networks.mlp import MLP
from rollbook.networks.normaliser import Moments, clipped, scale
from rollbook.networks.torso import Torso, encoder_for
from rollbook.rollouts.policies import TraceableActor
from rollbook.settings import Settings
from rollbook.trees import tree_map


class PolicyParams(NamedTuple):
    weights: Any  # Flat. A learner's other weights may follow the policy's.
    normaliser: Moments | None


def normalised(features: Features, moments: Moments | None, xp: Any) -> Features:
    return features if moments is None else _shifted(features, moments.mean, scale(moments), xp)


def _shifted(features: Features, mean: Any, factor: Any, xp: Any) -> Features:
    return Features(clipped((features.vector - mean) * factor, xp), features.images)


@dataclass(frozen=True)
class PolicyNetwork:
    """Observation to action, as pure functions of the parameters. Hashable, for JAX's cache."""

    encoder: Encoder
    torso: Torso
    body: MLP
    head: Any  # One of `heads.Head`.

    @classmethod
    def of(
        cls, settings: Settings, observations: gymnasium.Space[Any], head: heads.Head
    ) -> "PolicyNetwork":
        encoder = encoder_for(observations, settings.network)
        torso = Torso.of(encoder, settings.network, settings.lstm)
        body = MLP((torso.size, *settings.hidden, head.outputs), settings.activation)
        return cls(encoder, torso, body, head)

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.torso.shapes, self.body.shapes, self.head.shapes)

    def init(self, rng: np.random.Generator, log_std: float = 0.0) -> Array:
        # A small last layer starts every action about equally likely.
        params = self.torso.init(rng) | self.body.init(rng, output_gain=0.01)
        own = {
            name: np.full(shape, log_std, np.float32) for name, shape in self.head.shapes.items()
        }
        return self.layout.pack(params | own)

    def first_moments(self, wanted: bool) -> Moments | None:
        return Moments.empty((self.encoder.size,)) if wanted and self.encoder.continuous else None

    def unpack(self, params: PolicyParams) -> Params:
        named = self.layout.unpack(params.weights)
        if params.normaliser is not None:
            named["obs_mean"], named["obs_scale"] = params.normaliser.mean, scale(params.normaliser)
        return named

    def features(self, params: Params, obs: Any, xp: Any) -> Features:
        features = self.encoder(obs, xp)
        if "obs_mean" not in params:
            return features
        return _shifted(features, params["obs_mean"], params["obs_scale"], xp)

    def __call__(self, params: Params, features: Features, xp: Any) -> Any:
        """The outputs of a network without memory: [batch, outputs]."""
        return self.body(params, self.torso.embed(params, features, xp), xp)

    def sample(
        self, params: Params, obs: Any, memory: Any, starts: Any, mask: Any, noise: Any, xp: Any
    ) -> tuple[Any, Any]:
        x = self.torso.embed(params, self.features(params, obs, xp), xp)
        if self.torso.lstm:
            x, memory = self.torso.lstm.step(params, x, memory, starts, xp)
        return self.head.sample(params, self.body(params, x, xp), mask, noise, xp), memory

    def to_env(self, actions: Any, xp: Any) -> Any:
        return self.head.to_env(actions, xp)

    def random_share(self, explore: float) -> float:
        """The share of sampled actions that are uniformly random, if at least `explore` must be."""
        return float(max(explore, getattr(self.head, "epsilon", 0.0)))

    def check_fits(self, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]) -> None:
        if not self.encoder.fits(observations):
            shapes = ", ".join(str(part.shape) for part in self.encoder.parts)
            raise InputError(
                f"the policy observes shape {shapes}, but the env gives {observations}"
            )
        if not heads.head_fits(self.head, actions):
            raise InputError(f"the policy's actions are {self.head}, but the env takes {actions}")

    def describe(self) -> str:
        torso = self.torso
        parts = [f"{cnn.kind} CNN" for cnn in torso.cnns]
        parts += [torso.custom.reference] if torso.custom else []
        parts += [f"LSTM {torso.memory}"] if torso.memory else []
        return ", ".join([*parts, f"{self.body.activation} layers {self.body.sizes[1:-1]}"])

    def to_json(self) -> dict[str, Any]:
        torso = self.torso
        return {
            **{name: asdict(getattr(self, name)) for name in ("encoder", "body", "head")},
            "head_kind": type(self.head).__name__,
            "cnns": [asdict(cnn) for cnn in torso.cnns],
            "custom": torso.custom and torso.custom.reference,
            "lstm": torso.memory,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], network: Any = None) -> "PolicyNetwork":
        """A user's network is never imported on a file's word: the caller gives it."""
        data = _frozen(data)
        if data.get("custom") and network is None:
            raise InputError(
                f"this policy was trained with the network {data['custom']}; if you trust that "
                "code, pass it as network="
            )
        if network is not None and not data.get("custom"):
            raise InputError("network= cannot take effect: this policy has one of Rollbook's")
        encoder = encoder_from_json(data)
        cnns = tuple(CNN(**cnn) for cnn in data.get("cnns", ()))
        custom = None if network is None else Custom(network, encoder)
        torso = Torso(encoder.size, cnns, custom, data.get("lstm", 0))
        head = heads.KINDS[data["head_kind"]](**data["head"])
        return cls(encoder, torso, MLP(**data["body"]), head)


def encoder_from_json(network: dict[str, Any]) -> Encoder:
    return Encoder(tuple(Part(**part) for part in _frozen(network["encoder"]["parts"])))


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
    rng: np.random.Generator | None = None
    explore: float = 0.0  # The least share of uniformly random actions, unless deterministic.
    has_jax: bool = False  # CNNs then act in JAX, and so on any GPU.
    masked: bool = False  # Whether it was trained with action masks.

    def __post_init__(self) -> None:
        torso = self.program.torso
        self.stateful = bool(torso.memory)
        self._in_jax = bool(torso.custom or (torso.cnns and self.has_jax))

    def __call__(self, obs: Any, action_mask: Any = None) -> Any:
        """Actions for a batch of observations, or the action for one."""
        if self.stateful:
            raise InputError(
                "this policy has memory; start with state = policy.initial_state(num_envs), then "
                "call policy.act(obs, state, starts=...), which returns (actions, state)"
            )
        return self.act(obs, None, starts=False, action_mask=action_mask)[0]

    def initial_state(self, num_envs: int) -> Array | None:
        width = self.program.torso.memory
        return np.zeros((num_envs, 2 * width), np.float32) if width else None

    def act(
        self,
        obs: Any,
        state: Any,
        *,
        starts: Any,
        rng: np.random.Generator | None = None,
        action_mask: Any = None,
    ) -> tuple[Any, Any]:
        """(actions, state). `starts` marks the observations that are an episode's first."""
        batch = self.program.encoder.batch_shape(obs)
        count = batch[0] if batch else 1
        self.rng = self.rng or np.random.default_rng()
        noise = self.noise(rng or self.rng, 1, count)[0]
        mask = action_mask_in(obs, {"action_mask": action_mask})
        self.check_mask(mask)
        if mask is None and self.masked:
            fault = "this policy was trained with action masks, and may choose illegal actions"
            warnings.warn(f"{fault}; pass action_mask=", stacklevel=2)
        actions, state = self.sample(obs, state, np.broadcast_to(starts, count), mask, noise)
        return self.to_env(actions) if batch else self.to_env(actions)[0], state

    def with_mode(self, *, deterministic: bool, seed: int | None = None) -> "Policy":
        """The same weights, taking the best action or sampling. `seed` is for direct calls."""
        rng = None if seed is None else np.random.default_rng(seed)
        return replace(self, deterministic=deterministic, rng=rng, explore=0.0)

    def features(self, obs: Any) -> Array:
        """Observations other than images, flattened and normalised: [batch, features]."""
        return np.asarray(self.program.features(self._on_host, obs, np).vector)

    def check_mask(self, mask: Any) -> None:
        head = self.program.head
        if mask is not None and not isinstance(head, Controls) and mask.shape[-1] != head.size:
            raise InputError(
                f"an action mask has {mask.shape[-1]} entries, but there are {head.size} choices"
            )

    def noise(self, rng: np.random.Generator, rows: int, num_envs: int) -> Any:
        if self.deterministic:
            return np.zeros((rows, num_envs, self.program.head.noise_size), np.float32)
        return self.program.head.noise(
            rng, (rows, num_envs), self.program.random_share(self.explore)
        )

    def sample(self, obs: Any, state: Any, starts: Any, mask: Any, noise: Any) -> tuple[Any, Any]:
        if type(obs) is not np.ndarray:
            obs = tree_map(to_host, obs)
        if self.stateful:
            starts = to_host(starts)
        if not self._in_jax:
            return self.program.sample(self._on_host, obs, state, starts, mask, noise, np)
        obs = self.program.encoder.centred(obs)
        inputs = obs, state, starts if self.stateful else None, mask, noise
        actions, state = _compiled_sample()(self.program, self._on_device, *inputs)
        return np.asarray(actions), state

    def to_env(self, actions: Any) -> Any:
        return self.program.head.to_env(actions, np)

    @cached_property
    def _on_host(self) -> Params:
        return self.program.unpack(tree_map(np.asarray, self.params))

    @cached_property
    def _on_device(self) -> Any:
        return _compiled_unpack()(self.program, self.params)

    def __repr__(self) -> str:
        mode = "deterministic" if self.deterministic else "stochastic"
        return f"<Policy: {mode}, {self.program.describe()}>"


@cache
def _compiled_sample() -> Any:
    import jax

    return jax.jit(lambda network, *inputs: network.sample(*inputs, jax.numpy), static_argnums=0)


@cache
def _compiled_unpack() -> Any:
    import jax

    return jax.jit(PolicyNetwork.unpack, static_argnums=0)
