"""What each trainer calls its numbers."""

import re
from collections.abc import Collection
from typing import NamedTuple

from rollbook.sinks.points import RETURN_TAG

TUNE = "ray/tune/"


class Trainer(NamedTuple):
    name: str
    means: tuple[str, ...]  # Tags of a smoothed return, best first.
    clock: str  # A tag that is logged until training ends.


CLEANRL = Trainer("cleanrl", ("charts/avg_episodic_return",), "charts/SPS")
SB3 = Trainer("sb3", ("rollout/ep_rew_mean",), "time/fps")
SKRL = Trainer("skrl", ("Reward / Total reward (mean)",), "Reward / Instantaneous reward (mean)")
RLLIB = Trainer(
    "rllib",
    (
        f"{TUNE}env_runners/episode_return_mean",
        f"{TUNE}env_runners/episode_reward_mean",
        f"{TUNE}episode_reward_mean",
    ),
    f"{TUNE}time_this_iter_s",
)
TRAINERS = (CLEANRL, SB3, SKRL, RLLIB)
RLLIB_STEPS = (
    f"{TUNE}timesteps_total",
    f"{TUNE}num_env_steps_sampled_lifetime",
    f"{TUNE}env_runners/num_env_steps_sampled_lifetime",
)
_MEAN = re.compile(r"(?<![a-z])(mean|avg|average|smoothed|moving|running|ema)(?![a-z])")


def trainer_of(tags: Collection[str]) -> Trainer | None:
    if RETURN_TAG in tags:
        return CLEANRL
    return next((t for t in TRAINERS if any(tag in tags for tag in (*t.means, t.clock))), None)


def names_a_mean(name: str) -> bool:
    return bool(_MEAN.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
