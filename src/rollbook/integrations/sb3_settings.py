"""The settings of a Stable-Baselines3 model, which are the same before and after it is saved."""

from typing import Any

from stable_baselines3.common import noise
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.vec_env import VecEnv

from rollbook.integrations.common import arguments_of, parameters_of

# Where and how loudly the model runs, and arguments that are stored in another form.
NOT_SETTINGS = "env", "device", "verbose", "tensorboard_log", "stats_window_size", "policy"
NOT_THE_POLICYS = "observation_space", "action_space", "lr_schedule", "use_sde"
LIBRARIES = "stable_baselines3", "sb3_contrib", "sbx"  # They use the same names for algorithms.


def settings_of(model: BaseAlgorithm) -> dict[str, Any]:
    settings = {name: _plain(value) for name, value in arguments_of(model, NOT_SETTINGS).items()}
    settings |= {"policy": model.policy_class, "policy_kwargs": _policy_kwargs(model)}
    if normaliser := model.get_vec_normalize_env():
        settings["vec_normalize"] = arguments_of(normaliser, ["venv", *parameters_of(VecEnv)])
    kind = type(model)
    packages = (each.__module__.partition(".")[0] for each in kind.__mro__)
    library = next(each for each in packages if each in LIBRARIES)
    return {"algorithm": kind.__name__, "library": library, "n_envs": model.n_envs, **settings}


def _policy_kwargs(model: BaseAlgorithm) -> dict[str, Any]:
    """With the defaults, so that naming one makes no other method."""
    given = parameters_of(model.policy_class) | model.policy_kwargs
    # The policy works these out from its spaces, where they are None.
    for name in ("net_arch", "optimizer_kwargs", "features_extractor_kwargs"):
        if name in given:
            given[name] = getattr(model.policy, name, given[name])
    if (
        isinstance(layers := given.get("net_arch"), dict)
        and len(set(map(str, layers.values()))) == 1
    ):
        given["net_arch"] = next(iter(layers.values()))  # A list means the same for each network.
    return {name: value for name, value in given.items() if name not in NOT_THE_POLICYS}


def _plain(value: Any) -> object:
    """Without what SB3 wraps around an argument, and without the noise's current state."""
    if isinstance(value, noise.VectorizedActionNoise):
        return _plain(value.base_noise)
    if isinstance(value, noise.ActionNoise):
        mean = {"mean": value._mu} if hasattr(value, "_mu") else {}
        return {"class": type(value), **mean, **arguments_of(value)}
    if isinstance(value, TrainFreq):
        return [value.frequency, value.unit.value]
    # Older releases have neither class.
    if type(value).__module__ == "stable_baselines3.common.utils":
        inner = {"FloatSchedule": "value_schedule", "ConstantSchedule": "val"}
        if name := inner.get(type(value).__name__):
            return _plain(getattr(value, name))
    return value
