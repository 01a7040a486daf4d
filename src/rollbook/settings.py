"""Every training setting. Each has one name: as a keyword, a flag and a key in a TOML file."""

from collections.abc import Callable, Mapping
from dataclasses import InitVar, dataclass, field, fields
from functools import partial
from itertools import takewhile
from typing import Any, Literal, cast

STEP_CAP = 200_000
# The settings that say how to build an env. `evaluate`, `collect` and the doctor take them too.
ENV_SETTINGS = ("env_kwargs", "wrappers", "max_episode_steps", "action_repeat")


# Those that a resume may change.
PER_ATTEMPT = (
    *("steps", "checkpoint_every", "progress", "tensorboard", "sinks"),
    *("step_cap", "workers", "ray_address"),
)
# What the user permits in one call. They are never stored, nor read from a run.
PERMISSIONS = ("allow_changes", "trust_code")
ON_POLICY = ("ppo", "pg", "trpo")
VALUE_BASED = ("dqn", "c51", "qdagger")
SOFT = ("sac", "sac-ae")
ACTOR_CRITIC = ("ddpg", "td3", *SOFT)
OFF_POLICY = (*VALUE_BASED, *ACTOR_CRITIC)
ALGORITHMS = (*ON_POLICY, *OFF_POLICY)


def setting(
    default: Any,
    meaning: str,
    low: float | None = None,
    high: float | None = None,
    only: tuple[str, ...] = ALGORITHMS,
) -> Any:
    metadata = {"help": meaning, "low": low, "high": high, "only": only}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


on_policy = partial(setting, only=ON_POLICY)
off_policy = partial(setting, only=OFF_POLICY)


class _RemembersGiven:
    """Notes which arguments were given, since one that equals its default is still a choice."""

    __slots__ = ("_given",)  # A slot stays out of `vars(settings)`.
    _given: frozenset[str]

    def __new__(cls, *values: object, **named: object) -> Any:
        # `dataclasses.replace` passes its changes, then `_inherited`, then every other field.
        chosen = takewhile(lambda name: name != "_inherited", named)
        inherited = cast(frozenset[str], named.get("_inherited", ()))
        given = {*list(FIELDS)[: len(values)], *chosen, *inherited}
        self = super().__new__(cls)
        object.__setattr__(self, "_given", frozenset(given))
        return self

    def __reduce__(self) -> tuple[Callable[[], object], tuple[()], dict[str, object]]:
        return partial(type(self), **self.given()), (), vars(self)

    def given(self) -> dict[str, object]:
        """The settings that were given, and so win over a preset."""
        return {name: value for name, value in vars(self).items() if name in self._given}


@dataclass(frozen=True)
class Settings(_RemembersGiven):
    # Not a setting. `dataclasses.replace` reads this property, and hands its value to the copy.
    _inherited: InitVar[object] = field(default=property(lambda self: self._given), kw_only=True)

    # The run
    steps: int = setting(1_000_000, "Env steps to train for, over all envs.", 1, 10**15)
    seed: int = setting(0, "Seeds the networks, the envs and all sampling.", 0, 2**63 - 1)
    out: str | None = setting(None, "The run folder. By default, a new one in runs/.")
    resume: Literal["auto"] | None = setting(
        None, "With auto, a run that is in the folder goes on, or is left alone if it is done."
    )
    allow_changes: bool = setting(
        False, "Resume even if an env or your code has changed, and record that in the run."
    )
    trust_code: bool = setting(
        False, "Run the code that someone else's run names, for a resume, init_from or teacher."
    )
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
        STEP_CAP, "The most steps for which an episode is played on to reach its end.", 1
    )

    # Evaluation
    eval_envs: Mapping[str, Any] = setting(
        {}, "Held-out envs to evaluate in as well, each as name=ENV or name=ENV(key=value)."
    )
    eval_every: int | None = setting(
        None, "Steps between evaluations. By default a tenth of the run; 0 for only the last.", 0
    )
    eval_episodes: int = setting(10, "Episodes in an evaluation; 0 for no evaluations.", 0, 10**6)
    eval_deterministic: bool = setting(True, "Evaluate the likeliest action, not a sampled one.")

    # Collecting
    rollout_steps: int = setting(256, "Steps of each env in one iteration.", 1, 2**24)
    workers: int = setting(0, "Ray actors that share the envs; 0 for this process.", 0, 4096)
    ray_address: str | None = setting(None, "Their cluster. By default, a private local Ray.")
    batch_mode: Literal["truncate_episodes", "complete_episodes"] = on_policy(
        "truncate_episodes", "Whether an iteration cuts episodes or plays on to their ends."
    )

    # The networks
    network: Any = setting(
        "auto", "What sees observations first: auto, mlp, nature, impala, small, or file.py:Name."
    )
    lstm: int = setting(0, "The width of an LSTM after it; 0 for none.", 0, 4096, ("ppo", "pg"))
    hidden: tuple[int, ...] = setting((64, 64), "Widths of the hidden layers.", 1, 16_384)
    activation: Literal["tanh", "relu"] = setting("tanh", "The hidden layers' activation.")
    log_std: float = on_policy(-0.5, "The starting log deviation of continuous actions.", -20, 5)
    normalise_obs: bool = setting(True, "Normalise observations by their running moments.")
    normalise_reward: bool = setting(True, "Scale the learner's rewards by their discounted sums.")

    # Learning
    learning_rate: float = setting(1e-3, "Adam's step size.", 0)
    anneal: bool = setting(True, "Lower the learning rate, and max_kl, linearly to 0 over the run.")
    adam_epsilon: float = setting(1e-5, "Added to the root of Adam's second moment.", 1e-30)
    max_grad_norm: float | None = setting(
        0.5, "Each network's gradient is clipped to this norm; none for no clipping.", 1e-12
    )
    gamma: float = setting(0.99, "The discount.", 0, 1)

    # On-policy
    epochs: int = on_policy(10, "Passes over each batch. In pg and trpo, the critic's.", 1, 1000)
    minibatch_size: int = on_policy(256, "Samples in a step of those, or the whole batch.", 1)
    shuffle: bool = on_policy(True, "Shuffle each epoch. Off, samples go episode by episode.")
    gae_lambda: float = on_policy(0.95, "How far advantages look ahead, from 0 to 1.", 0, 1)
    entropy_coef: float = on_policy(0.0, "The weight of the entropy bonus.")
    value_coef: float = setting(
        0.5, "The value loss's weight, where a CNN or LSTM is shared.", 0, only=("ppo", "pg")
    )
    clip: float = setting(
        0.2, "The bound on the change of an action's probability ratio.", 0, only=("ppo",)
    )
    max_kl: float = setting(0.01, "The trust region: a step's mean KL.", 1e-12, only=("trpo",))
    damping: float = setting(0.1, "Added to the Fisher matrix's diagonal.", 1e-12, only=("trpo",))

    # Off-policy
    buffer_size: int = off_policy(1_000_000, "Transitions in the replay buffer.", 1, 10**9)
    batch_size: int = off_policy(256, "Samples in an update.", 1, 2**17)
    train_every: float = off_policy(1.0, "Env steps for each update; 0.5 gives two a step.", 1e-3)
    learning_starts: int = off_policy(1000, "Steps of random actions before any update.", 0)
    explore_share: float = off_policy(
        0.0, "The part of the run over which the share of random actions falls from 1.", 0, 1
    )
    n_step: int = off_policy(1, "Rewards in a target, before it bootstraps.", 1, 1000)
    tau: float = off_policy(0.005, "How far target networks move to the online ones.", 0, 1)
    target_every: int = off_policy(1, "Updates between those moves.", 1, 10**9)
    epsilon: float = setting(0.02, "The least share of random actions.", 0, 1, VALUE_BASED)
    double: bool = setting(True, "The online network picks a target's action.", only=VALUE_BASED)
    atoms: int = setting(51, "Points in a distribution of returns.", 2, 1001, ("c51",))
    v_min: float = setting(-10.0, "The lowest of them, in the learner's rewards.", only=("c51",))
    v_max: float = setting(10.0, "The highest of them.", only=("c51",))
    teacher: Any = setting(None, "The run, checkpoint or policy to imitate.", only=("qdagger",))
    teacher_steps: int = setting(20_000, "Steps that it plays first.", 1, only=("qdagger",))
    offline_updates: int = setting(5000, "Updates on those alone.", 0, only=("qdagger",))
    wean_share: float = setting(
        0.5, "The part of the run over which imitation fades out.", 1e-9, only=("qdagger",)
    )
    temperature: float = setting(0.1, "Values over this are logits.", 1e-6, only=("qdagger",))
    policy_delay: int = setting(1, "Updates for each of the actor's.", 1, 1000, ACTOR_CRITIC)
    action_noise: float = setting(
        0.1, "The deviation of exploring noise, on actions in [-1, 1].", 0, only=("ddpg", "td3")
    )
    target_noise: float = setting(0.2, "That of the noise on a target's action.", 0, only=("td3",))
    alpha: float = setting(0.1, "The starting weight of entropy, which is tuned.", 1e-12, only=SOFT)
    target_entropy: float | None = setting(
        None, "What it is tuned to. By default, -1 per continuous dimension.", only=SOFT
    )
    entropy_share: float = setting(
        0.3, "The default for Discrete actions, as a share of the most.", 0, 1, ("sac",)
    )
    encoder_tau: float = setting(0.05, "As tau, for the encoder.", 0, 1, ("sac-ae",))


FIELDS = {each.name: each for each in fields(Settings)}


def applies(name: str, algorithm: str | None) -> bool:
    """Whether a built-in algorithm reads this setting. A user's own may read any."""
    return algorithm not in ALGORITHMS or algorithm in FIELDS[name].metadata["only"]


def setting_name(key: str) -> str:
    """`Num-Envs` is `num_envs`."""
    return key.lower().replace("-", "_")
