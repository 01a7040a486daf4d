"""One gradient step of an off-policy algorithm: what it is given, and what it can do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rollbook.algorithms.adam import Adam, Fit, in_pieces
from rollbook.algorithms.fitting import Statistics
from rollbook.episodes.table import Array
from rollbook.networks.encoder import Features
from rollbook.networks.layout import Layout, Params
from rollbook.networks.policy import PolicyNetwork

Carried = TypeVar("Carried")


class Sample(NamedTuple):
    """A batch from the replay buffer. A target is `rewards + discounts * V(next_features)`."""

    features: Features
    actions: Any
    rewards: Any  # Discounted, over up to n steps.
    discounts: Any  # gamma^steps, or 0 after a termination.
    next_features: Features
    action_masks: Any = None
    next_action_masks: Any = None
    extras: Any = None
    noise: Any = None  # Standard normal, as [draw, batch, action].

    def target(self, next_values: Any) -> Any:
        return self.rewards + self.discounts * next_values


class Followed(NamedTuple):
    """A network, and the target copy of its weights that trails it."""

    fit: Fit
    target: Any

    @classmethod
    def of(cls, weights: Array) -> "Followed":
        return cls(Fit.of(weights), weights)


@dataclass(frozen=True)
class Update:
    number: Any  # Of updates before this one.
    progress: Any
    adam: Adam
    tau: float
    target_every: int

    def descend(
        self, loss: Callable[[Params], tuple[Any, Carried]], layout: Layout, fit: Fit
    ) -> tuple[Fit, Carried]:
        """One Adam step on the mean of `loss`, whose second result is passed on."""

        def mean(params: Params) -> tuple[jax.Array, Carried]:
            losses, others = loss(params)
            return losses.mean(), others

        grads, others = jax.grad(mean, has_aux=True)(layout.unpack(fit.weights))
        return self.adam.step(fit, layout.pack_like(fit.weights, grads, jnp), self.progress), others

    def follow(self, fit: Fit, target: Any, tau: Any = None) -> Followed:
        """Every `target_every` updates, the target moves a share `tau` of the way."""
        tau = self.tau if tau is None else tau

        def moved() -> Any:
            return jax.tree.map(lambda old, new: (1 - tau) * old + tau * new, target, fit.weights)

        return Followed(fit, self.every(self.target_every, moved, target))

    def every(self, period: int, change: Callable[[], Carried], unchanged: Carried) -> Carried:
        if period == 1:
            return change()
        result: Carried = jax.lax.cond(self.number % period == 0, change, lambda: unchanged)
        return result


class Rule(Protocol):
    """An off-policy algorithm. It must be hashable, as a frozen dataclass is.

    It may have `layouts`: a tree like `nets`, with a `Layout` in place of each network and None
    elsewhere. `step` then gets their weights in `Pieces`, which is quicker if they are wide.
    A subclass must state it again, since its own steps may need flat weights.
    """

    @property
    def network(self) -> PolicyNetwork: ...

    @property
    def draws(self) -> int:
        """How many normal draws of an action's size each sample needs."""

    def init(self, rng: np.random.Generator) -> Any:
        """`nets`: everything that it learns."""

    def policy_weights(self, nets: Any) -> Any: ...

    def step(self, nets: Any, sample: Sample, update: Update) -> tuple[Any, Statistics]:
        """Traced. Each statistic is logged as its mean over samples and updates."""


def nets_in_pieces(rule: Any, nets: Any) -> Any:
    return jax.tree.map(
        lambda layout, net: in_pieces(layout, net) if layout else net,
        rule.layouts if "layouts" in vars(type(rule)) else None,
        nets,
        is_leaf=lambda node: node is None,
    )
