"""Deep deterministic policy gradient (Lillicrap et al. 2016), exploring with normal noise."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import jax.numpy as jnp
import numpy as np

from rollbook.algorithms.fitting import Statistics
from rollbook.algorithms.learner import configured
from rollbook.algorithms.off_policy import OffPolicy
from rollbook.algorithms.updates import Followed, Sample, Update
from rollbook.networks.controls import Deterministic
from rollbook.networks.critic import Critic
from rollbook.networks.heads import head_of
from rollbook.networks.layout import Params
from rollbook.networks.policy import PolicyNetwork
from rollbook.settings import Settings


class Nets(NamedTuple):
    actor: Followed
    critic: Followed
    policy_loss: Any  # As of the actor's last step.


def regression(values: Any, targets: Any) -> tuple[Any, Statistics]:
    """Each critic's (Q - y)^2 / 2, summed. `values` is [critic, batch]."""
    losses = (values - targets) ** 2 / 2
    return losses.sum(axis=0), {"q_loss": losses, "q_value": values}


@dataclass(frozen=True)
class DDPG:
    network: PolicyNetwork
    critic: Critic
    policy_delay: int
    draws = 0

    @property
    def layouts(self) -> Any:
        return Nets._make([self.network.layout, self.critic.layout, None])

    def init(self, rng: np.random.Generator) -> Nets:
        actor, critic = self.network.init(rng), self.critic.init(rng, output_gain=0.01)
        return Nets(Followed.of(actor), Followed.of(critic), np.float32(0))

    def policy_weights(self, nets: Nets) -> Any:
        return nets.actor.fit.weights

    def step(self, nets: Nets, sample: Sample, update: Update) -> tuple[Nets, Statistics]:
        network, critic, targets = self.network, self.critic, self.targets(nets, sample)

        def critic_loss(params: Params) -> tuple[Any, Statistics]:
            return regression(critic(params, sample.features, jnp, sample.actions)[:, 0], targets)

        fit, statistics = update.descend(critic_loss, critic.layout, nets.critic.fit)
        judge = critic.layout.unpack(fit.weights)

        def actor_loss(params: Params) -> tuple[Any, Any]:
            """-Q(s, mu(s)), by the first critic."""
            actions = jnp.tanh(network(params, sample.features, jnp))
            losses = -critic.first(judge, sample.features, jnp, actions)[0, 0]
            return losses, losses.mean()

        def improved() -> tuple[Followed, Any, Any]:
            actor, loss = update.descend(actor_loss, network.layout, nets.actor.fit)
            target = update.follow(fit, nets.critic.target).target
            return update.follow(actor, nets.actor.target), target, loss

        unchanged = nets.actor, nets.critic.target, nets.policy_loss
        actor, target, loss = update.every(self.policy_delay, improved, unchanged)
        return Nets(actor, Followed(fit, target), loss), statistics | {"policy_loss": loss}

    def targets(self, nets: Nets, sample: Sample) -> Any:
        """y = r + gamma Q'(s', a'), by the lowest of the target critics."""
        actor = self.network.layout.unpack(nets.actor.target)
        actions = self.next_actions(
            jnp.tanh(self.network(actor, sample.next_features, jnp)), sample
        )
        critic = self.critic.layout.unpack(nets.critic.target)
        return sample.target(self.critic(critic, sample.next_features, jnp, actions)[:, 0].min(0))

    def next_actions(self, of_target_actor: Any, sample: Sample) -> Any:
        return of_target_actor


def create(
    settings: Settings,
    observations: gymnasium.Space[Any],
    actions: gymnasium.Space[Any],
    kind: type[DDPG] = DDPG,
    critics: int = 1,
) -> OffPolicy:
    head = head_of(Deterministic, actions, deviation=settings.action_noise)
    network = PolicyNetwork.of(settings, observations, head)
    critic = Critic.like(network, count=critics, actions=head.size)
    return OffPolicy(
        configured(kind, settings, network=network, critic=critic), settings, observations
    )
