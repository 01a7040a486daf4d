"""Every training setting. Each has one name: as a keyword, a flag and a key in a TOML file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

STEP_CAP = 200_000
# The settings that say how to build an env. `evaluate`, `collect` and the doctor take them too.
ENV_SETTINGS = ("env_kwargs", "wrappers", "max_episode_steps", "action_repeat")


def setting(default: Any, meaning: str, low: float | None = None, high: float | None = None) -> Any:
    metadata = {"help": meaning, "low": low, "high": high}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    # The run
    steps: int = setting(1_000_000, "Env steps to train for, over all envs.", 1, 10**15)
    seed: int = setting(0, "Seeds the networks, the envs and all sampling.", 0, 2**63 - 1)
    out: str | None = setting(None, "The run folder. By default, a new one in runs/.")
    init_from: str | None = setting(
        None, "A run or checkpoint file whose networks and normalisers to start from."
    )
    target_return: float | None = setting(None, "Stop once an evaluation's mean reaches this.")
    checkpoint_every: int | None = setting(
        None, "Steps between checkpoints. By default, one a minute. There is always a last one.", 1
    )
    progress: bool = setting(True, "Show progress in the terminal.")
    tensorboard: bool = setting(True, "Write TensorBoard event files.")
    sinks: tuple[Any, ...] = setting(
        (), "Where else the run goes: csv, monitor, wandb[:episodes] or mlflow[:episodes]."
    )

    # The env
    num_envs: int | None = setting(
        None, "Envs stepped together. By default 8, or a ready env's own number.", 1, 2**20
    )
    env_kwargs: Mapping[str, Any] = setting({}, "Arguments of the env's constructor.")
    wrappers: tuple[Any, ...] = setting(
        (), "Wrappers, innermost first, each as module:Name or file.py:Name(key=value)."
    )
    max_episode_steps: int | None = setting(
        None, "A time limit, in place of a named env's own or for an env with none.", 1, 2**31 - 1
    )
    action_repeat: int | None = setting(None, "Env steps for each action of the agent.", 1, 1000)
    columns: Mapping[str, Any] = setting(
        {}, "Extra episode columns, each as name=reducer or name=info_key:reducer."
    )
    step_cap: int = setting(
        STEP_CAP, "An episode that must be played to its end is an error past this many steps.", 1
    )

    # Evaluation
    eval_every: int | None = setting(
        None, "Steps between evaluations. By default a tenth of the run; 0 for only the last.", 0
    )
    eval_episodes: int = setting(10, "Episodes in an evaluation; 0 for no evaluations.", 0, 10**6)
    eval_deterministic: bool = setting(True, "Evaluate the likeliest action, not a sampled one.")

    # Collecting
    rollout_steps: int = setting(256, "Steps of each env in one iteration.", 1, 2**24)
    batch_mode: Literal["truncate_episodes", "complete_episodes"] = setting(
        "truncate_episodes", "Whether an iteration cuts episodes or plays on to their ends."
    )

    # The networks
    hidden: tuple[int, ...] = setting((64, 64), "Widths of the hidden layers.", 1, 16_384)
    activation: Literal["tanh", "relu"] = setting("tanh", "The hidden layers' activation.")
    log_std: float = setting(-0.5, "The starting log deviation of continuous actions.", -20, 5)
    normalise_obs: bool = setting(True, "Normalise observations by their running moments.")
    normalise_reward: bool = setting(
        True, "Scale the learner's rewards by the deviation of their discounted sums."
    )

    # Learning
    epochs: int = setting(10, "Passes over each batch.", 1, 1000)
    minibatch_size: int = setting(256, "Samples in a gradient step, or the whole batch if less.", 1)
    shuffle: bool = setting(True, "Shuffle each epoch. Off, samples go episode by episode.")
    learning_rate: float = setting(1e-3, "Adam's step size.", 0)
    anneal: bool = setting(True, "Lower the learning rate linearly to 0 over the run.")
    max_grad_norm: float = setting(0.5, "Each network's gradient is clipped to this norm.", 1e-12)
    gamma: float = setting(0.99, "The discount.", 0, 1)
    gae_lambda: float = setting(0.95, "How far advantages look ahead, from 0 to 1.", 0, 1)
    clip: float = setting(0.2, "PPO's bound on the change of an action's probability ratio.", 0)
    entropy_coef: float = setting(0.0, "The weight of the entropy bonus.")


FIELDS = {each.name: each for each in fields(Settings)}
