"""skrl."""

import dataclasses
import json
import pickletools
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import numpy as np
import skrl  # type: ignore[import-untyped,unused-ignore]
import torch

from rollbook.episodes.summary import Summary
from rollbook.errors import InputError
from rollbook.integrations.common import BUDGET, layers_of
from rollbook.integrations.resuming import (
    KEY,
    TrainerState,
    goes_on_from,
    note_lost,
    reopen,
    trainer_state,
)
from rollbook.runs.folder import PathLike
from rollbook.runs.run import Run

__all__ = ["Run", "recorded", "resumed"]  # All in one line of the user's script.

Agent = TypeVar("Agent", bound=type)
RETURN, LENGTH = "Reward / Total reward", "Episode / Total timesteps"
STATISTICS = ("mean", "min", "max")
PREFIX = "rollbook state: "  # Marks the state among a checkpoint's strings.
MIXIN_OPTION = re.compile(r"_(?:m?[gc]|d|t)_(\w+)")  # Such as GaussianMixin's `_g_min_log_std`.


def resumed(
    path: PathLike, checkpoint: PathLike | None, config: object = None, **options: Any
) -> Run:
    """The run at the state that the agent's checkpoint holds. `options` are `Run`'s."""
    return reopen(path, config, _state_in(checkpoint) if checkpoint else None, **options)


def recorded(agent_class: Agent, run: Run) -> Agent:
    """The agent class, with its episode curves and its choice of best agent taken from the run.

    The run must track the env: `wrap_env(run.track(env))`. The agent's settings and its other
    curves reach the run, and its checkpoints hold the run's state.
    """

    class Recorded(agent_class):  # type: ignore[misc,valid-type]
        _returns = _lengths = Summary()  # Of the episodes since the last write.
        timesteps_done = 0  # In the whole run, where skrl's own count starts again at a resume.
        _earlier = 0  # Those before the resume.
        _writes = _logged = False
        _loaded: TrainerState | None = None

        def __init__(self, *arguments: Any, **options: Any):
            super().__init__(*arguments, **options)
            self.checkpoint_modules[KEY] = _StateModule(self._state, self._load_state)

        def act(self, observations: Any, *arguments: Any, **options: Any) -> Any:
            if self.training and options.get("timestep") == 0:
                self._begin(len(observations), options["timesteps"])
            return super().act(observations, *arguments, **options)

        def post_interaction(self, *, timestep: int, timesteps: int) -> None:
            steps, write, save = timestep + 1, self.write_interval, self.checkpoint_interval
            self.timesteps_done, self._logged = self._earlier + steps, False
            self._writes = write > 0 and steps % write == 0
            if self._writes or (save > 0 and steps % save == 0):
                if run.step == run.first_step:
                    raise InputError("the run has seen no step; train on wrap_env(run.track(env))")
                self._returns += run.end_iteration()
                self._lengths += run.last_iteration.lengths
                # skrl picks its best agent by these, and no such choice may rest on an early mean.
                self._show(Summary() if self._returns.early else self._returns)
            super().post_interaction(timestep=timestep, timesteps=timesteps)
            self._writes = False
            if self.training and steps == timesteps:
                run.unfinished = False

        def write_checkpoint(self, *, timestep: int, timesteps: int) -> None:
            if self._writes:  # skrl writes its curves afterwards, and a resume would drop them.
                self._log()
            step = None if timestep is None else self._earlier + timestep
            super().write_checkpoint(timestep=step, timesteps=self._earlier + timesteps)

        def write_tracking_data(self, *, timestep: int, timesteps: int) -> None:
            if not self._logged:
                self._log()
            self._logged, self._returns, self._lengths = False, Summary(), Summary()
            earlier = self._earlier
            super().write_tracking_data(timestep=earlier + timestep, timesteps=earlier + timesteps)

        def _begin(self, num_envs: int, timesteps: int) -> None:
            state, self._loaded, run.unfinished = self._loaded, None, True
            if goes_on_from(run, state) and state:
                self._earlier = state["timesteps"]
                self.checkpoint_best_modules["reward"] = state["best"]
                note_lost(run, *_lost(self))
            budget = (self._earlier + timesteps) * num_envs
            run.add_config(_settings_of(self) | {"num_envs": num_envs, BUDGET: budget})

        def _state(self) -> TrainerState | None:
            if run.closed:
                return None
            best = float(self.checkpoint_best_modules["reward"])
            return trainer_state(run, timesteps=self.timesteps_done, best=best)

        def _load_state(self, state: TrainerState | None) -> None:
            self._loaded = state
            self.timesteps_done = state["timesteps"] if state and state["id"] == run.id else 0

        def _log(self) -> None:
            self._show(self._returns)
            run.log({tag: _reduced(tag, values) for tag, values in self.tracking_data.items()})
            self._logged = True

        def _show(self, returns: Summary) -> None:
            for name, summary in ((RETURN, returns), (LENGTH, self._lengths)):
                for statistic in STATISTICS:
                    self.tracking_data.pop(f"{name} ({statistic})", None)
                    if summary.count:
                        self.tracking_data[f"{name} ({statistic})"] = [getattr(summary, statistic)]

    Recorded.__name__ = Recorded.__qualname__ = agent_class.__name__  # skrl names folders by it.
    return cast(Agent, Recorded)


def _reduced(tag: str, values: list[float]) -> Any:
    """As skrl itself does."""
    if tag.endswith("(min)"):
        return np.min(values)
    return np.max(values) if tag.endswith("(max)") else np.mean(values)


class _StateModule:
    """Is saved and loaded with the agent's modules. As text, it can be found without unpickling."""

    def __init__(
        self, take: Callable[[], TrainerState | None], load: Callable[[TrainerState | None], None]
    ):
        self._take, self._load = take, load

    def state_dict(self) -> str:
        return PREFIX + json.dumps(self._take())

    def load_state_dict(self, text: str) -> None:
        self._load(json.loads(text.removeprefix(PREFIX)))


def _state_in(checkpoint: PathLike) -> TrainerState | None:
    try:
        with zipfile.ZipFile(checkpoint) as file:
            (name,) = (each for each in file.namelist() if each.endswith("/data.pkl"))
            texts = [text for _, text, _ in pickletools.genops(file.read(name))]
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {checkpoint} as a checkpoint of skrl: {error}") from None
    found = (text for text in texts if isinstance(text, str) and text.startswith(PREFIX))
    return cast(TrainerState | None, json.loads(next(found, "null").removeprefix(PREFIX)))


def _settings_of(agent: Any) -> dict[str, object]:
    settings = {each.name: getattr(agent.cfg, each.name) for each in dataclasses.fields(agent.cfg)}
    del settings["experiment"]  # Where and how often skrl writes.
    for name, value in settings.items():
        if isinstance(value, Mapping):
            settings[name] = {k: v for k, v in value.items() if k not in ("device", "size")}
    if (memory := agent.memory) is not None:
        settings["memory"] = {"class": type(memory), "size": memory.memory_size}
    if torch.initial_seed() == skrl.config.torch.key:  # Otherwise `set_seed` was not called.
        settings["seed"] = torch.initial_seed()
    models = {role: _model(model) for role, model in agent.models.items() if model is not None}
    return {"algorithm": type(agent).__name__, "library": "skrl", **settings, "models": models}


def _model(model: Any) -> dict[str, object]:
    options = {
        found[1]: value
        for name, value in vars(model).items()
        if (found := MIXIN_OPTION.fullmatch(name)) and isinstance(value, int | float | str)
    }
    return {"class": type(model).__name__, "layers": layers_of(model), **options}


def _lost(agent: Any) -> Iterator[str]:
    cfg = agent.cfg
    if agent.memory is not None and not hasattr(cfg, "rollouts") and not len(agent.memory):
        yield "the replay memory"
    if unlearned := agent.timesteps_done % getattr(cfg, "rollouts", 1):
        yield f"the {unlearned:,} timesteps that had not been learned from"
    schedules = "learning_rate_scheduler", "exploration_scheduler", "random_timesteps"
    if any(np.any(getattr(cfg, name, None)) for name in (*schedules, "learning_starts")):
        yield "the progress of skrl's schedules and warm-up"
