"""QDagger (Agarwal et al. 2022): DQN that also imitates a teacher, until it is weaned.

It first learns offline from the teacher's own play, then online from its own. The weight of
imitation falls linearly to 0. The paper's other rule, a ratio of returns, needs them positive.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from rollbook.algorithms import off_policy
from rollbook.algorithms.dqn import DQN, network_for
from rollbook.algorithms.fitting import Statistics
from rollbook.algorithms.launching import compiled
from rollbook.algorithms.learner import Scalars, configured
from rollbook.algorithms.slicing import torso_outputs
from rollbook.algorithms.updates import Sample
from rollbook.errors import InputError
from rollbook.networks.choices import Greedy
from rollbook.networks.policy import Policy, PolicyNetwork, PolicyParams
from rollbook.rollouts.batch import Batch
from rollbook.settings import Settings


@dataclass(frozen=True)
class Distilling(DQN):
    temperature: float
    wean_share: float
    layouts = DQN.layouts

    def loss(
        self, outputs: Any, targets: Any, sample: Sample, progress: Any
    ) -> tuple[Any, Statistics]:
        """DQN's, plus lambda KL(teacher || softmax(Q / temperature)). Equation 2."""
        losses, statistics = super().loss(outputs, targets, sample, progress)
        logits = outputs / self.temperature
        kl = self.network.head.kl(({}, sample.extras), ({}, logits), sample.action_masks, jnp)
        weight = jnp.maximum(1 - progress / self.wean_share, 0)
        return losses + weight * kl, statistics | {"distil_loss": kl, "distil_weight": weight}


@compiled
def teacher_logits(
    network: PolicyNetwork, params: PolicyParams, obs: Any, memory: Any, starts: jax.Array
) -> tuple[Any, Any]:
    """For [time, env] observations: the teacher's preferences, and its memory after the last."""
    named = network.unpack(params)
    x, memories = torso_outputs(network, named, network.features(named, obs, jnp), memory, starts)
    preferences = network.head.preferences(network.body(named, x, jnp), jnp)
    return preferences.reshape(*starts.shape, -1), None if memories is None else memories[-1]


class State(NamedTuple):
    student: off_policy.State
    teacher_memory: Any


class QDagger:
    def __init__(self, student: off_policy.OffPolicy, teacher: Policy):
        self.student, self.teacher, self.replay = student, teacher, student.replay

    def init(self, rng: np.random.Generator, num_envs: int) -> State:
        return State(self.student.init(rng, num_envs), self.teacher.initial_state(num_envs))

    def policy(self, state: State) -> Policy:
        return self.student.policy(state.student)

    def with_weights(self, state: State, other: State) -> State:
        return state._replace(student=self.student.with_weights(state.student, other.student))

    def pretrain(
        self, state: State, play: Callable[[Policy], Batch], rng: np.random.Generator
    ) -> tuple[State, Scalars]:
        settings = self.student.settings
        actor = replace(self.teacher, deterministic=False, explore=settings.epsilon)
        while self.replay.added < settings.teacher_steps:
            batch = play(actor)
            logits, memory = self._advice(state, batch)
            state = State(self.student.remember(state.student, batch, logits)[0], memory)
        student, scalars = self.student.learn(state.student, settings.offline_updates, rng, 0.0)
        return state._replace(student=student), scalars

    def update(
        self, state: State, batch: Batch, rng: np.random.Generator, progress: float
    ) -> tuple[State, Scalars]:
        logits, memory = self._advice(state, batch)
        student, scalars = self.student.update(state.student, batch, rng, progress, logits)
        return State(student, memory), scalars

    def _advice(self, state: State, batch: Batch) -> tuple[Any, Any]:
        """The teacher sees each transition once, and its logits are kept in the replay buffer."""
        teacher, starts = self.teacher, batch.labels.t == 0
        obs = teacher.program.encoder.centred(batch.transitions.obs)
        logits, memory = teacher_logits(
            teacher.program, teacher.params, obs, state.teacher_memory, starts
        )
        of_values = isinstance(teacher.program.head, Greedy)
        return logits / self.student.settings.temperature if of_values else logits, memory


def create(
    settings: Settings, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]
) -> QDagger:
    teacher = settings.teacher
    if not isinstance(teacher, Policy):
        raise InputError("qdagger needs a teacher; give any saved run, as in --teacher runs/ppo")
    try:
        teacher.program.check_fits(observations, actions)
    except InputError as error:
        raise InputError(f"the teacher does not suit this env: {error}") from None
    rule = configured(Distilling, settings, network=network_for(settings, observations, actions))
    student = off_policy.OffPolicy(
        rule, settings, observations, offline_steps=settings.teacher_steps
    )
    return QDagger(student, replace(teacher, has_jax=True))
