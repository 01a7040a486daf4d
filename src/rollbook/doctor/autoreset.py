"""Telling a Gymnasium vector env's autoreset mode from its behaviour."""

import numpy as np
from gymnasium.vector.utils import batch_space

from rollbook.doctor.patient import seeded
from rollbook.envs.adapters.gymnasium import GymVector, known_autoreset
from rollbook.episodes.devices import to_host


def real_autoreset(adapter: GymVector) -> str | None:
    """The mode that the env's behaviour shows, or the declared one where it shows nothing."""
    base = adapter.core
    if known_autoreset(base):
        return adapter.autoreset  # These follow their own attribute, whatever the metadata says.
    actions = seeded(batch_space(base.single_action_space, base.num_envs), 0)
    base.reset(seed=0)
    after_ends: list[tuple[float, bool]] = []
    first_rewards, ages, lengths = None, np.zeros(base.num_envs, int), []
    done = np.zeros(base.num_envs, bool)
    for _ in range(2 * (adapter.time_limit() or 600) + 10):
        _, rewards, terminated, truncated, info = base.step(actions.sample())
        rewards, ended = to_host(rewards), to_host(terminated | truncated)
        if "final_obs" in info or "final_observation" in info:
            return "same_step"
        first_rewards = rewards.copy() if first_rewards is None else first_rewards
        after_ends += zip(rewards[done].tolist(), ended[done].tolist(), strict=True)
        ages += 1
        lengths += ages[ended].tolist()
        ages[ended], done = 0, ended.copy()
    if not after_ends or first_rewards is None:
        return adapter.autoreset
    if all(again for _, again in after_ends) and lengths[0] > 1:
        return "disabled"
    if any(reward or again for reward, again in after_ends):
        return "disabled" if adapter.autoreset == "disabled" else "same_step"
    # A reset-only row pays nothing, and makes every episode after the first look a step longer.
    firsts, laters = set(lengths[: base.num_envs]), set(lengths[base.num_envs :])
    if len(firsts) == len(laters) == 1 and laters.pop() - (first := firsts.pop()) in (0, 1):
        return "same_step" if lengths[-1] == first else "next_step"
    return "next_step" if first_rewards.all() else adapter.autoreset
