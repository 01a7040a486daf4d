"""Trust region policy optimisation (Schulman et al. 2015, appendix C).

The critic never shares a torso: fitting it would move the policy outside its region.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

from rollbook.algorithms.adam import Fit
from rollbook.algorithms.advantages import Samples
from rollbook.algorithms.fitting import Objective, Schedule, Statistics
from rollbook.algorithms.launching import compiled
from rollbook.algorithms.on_policy import OnPolicy
from rollbook.algorithms.scalars import Packed
from rollbook.algorithms.slicing import PADDING, summed
from rollbook.networks.layout import Params
from rollbook.settings import Settings

CG_STEPS = 10
BACKTRACKS, SHRINK = 10, 0.8


def surrogate_loss(log_probs: jax.Array, samples: Samples) -> tuple[jax.Array, Statistics]:
    """-A pi(a|s) / pi_old(a|s)"""
    return -jnp.exp(log_probs - samples.log_probs) * samples.advantages, {}


def natural_step(
    gradient: jax.Array, fisher: Callable[[jax.Array], jax.Array], max_kl: Any
) -> jax.Array:
    """The step s along -F^-1 g at which the KL's quadratic model, s'Fs / 2, reaches `max_kl`."""
    direction, _ = cg(fisher, -gradient, maxiter=CG_STEPS)  # type: ignore[no-untyped-call]
    curvature = jnp.dot(direction, fisher(direction))
    return jnp.where(curvature <= 0, 0, jnp.sqrt(2 * max_kl / curvature) * direction)


def line_search(acceptable: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The largest of 1, SHRINK, SHRINK^2 ... that is acceptable, or else 0."""
    tries = jax.lax.while_loop(
        lambda tries: (tries < BACKTRACKS) & ~acceptable(SHRINK**tries), lambda n: n + 1, 0.0
    )
    return jnp.where(tries < BACKTRACKS, SHRINK**tries, 0)


@dataclass(frozen=True)
class TRPO(OnPolicy):
    max_kl: float
    damping: float

    @compiled
    def fit_actor(self, fit: Fit, data: Any, order: Schedule, progress: Any) -> tuple[Fit, Packed]:
        network, old, indices = self.nets.network, fit.weights, order.indices[0]
        count = jnp.maximum((indices != PADDING).sum(), 1)

        def kl_from_old(params: Params, samples: Samples) -> tuple[jax.Array, Statistics]:
            both = (network.layout.unpack(old), params)
            sides = ((each, network(each, samples.features, jnp)) for each in both)
            return network.head.kl(*sides, samples.action_masks, jnp), {}

        def mean(objective: Objective, weights: jax.Array) -> Any:
            params = network.layout.unpack(weights)
            sums = summed(
                lambda i: objective.of_slice(params, i)[0], indices, objective.slice_limit
            )
            return sums / count

        surrogate = self.actor_objective(data, order)
        kl = replace(surrogate, loss=kl_from_old)

        @jax.jit  # Traced once, for all its uses.
        def fisher(vector: jax.Array) -> Any:
            _, product = jax.jvp(lambda w: kl.gradient(w, indices)[0], (old,), (vector,))
            return product / count + self.damping * vector

        gradient, statistics = surrogate.gradient(old, indices)
        max_kl = self.max_kl * (1 - progress if self.adam.anneal else 1)
        step, before = natural_step(gradient / count, fisher, max_kl), mean(surrogate, old)

        def acceptable(share: jax.Array) -> Any:
            weights = old + share * step
            return (mean(kl, weights) <= max_kl) & (mean(surrogate, weights) < before)

        share = line_search(acceptable)
        weights = old + share * step
        statistics = {name: sums.sum() / count for name, sums in statistics.items()}
        statistics |= {"kl": mean(kl, weights), "step_share": share}
        return fit._replace(weights=weights), Packed.of(statistics)


def create(
    settings: Settings, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]
) -> Any:
    return TRPO.create(
        surrogate_loss, settings, observations, actions, whole_batch=True, share_torso=False
    )
