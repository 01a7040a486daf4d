"""Which runs are of the same env, so that they share a panel, and what to call it."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from rollbook.analysis.load import RunInfo, RunSeries
from rollbook.analysis.results import Panel
from rollbook.digests import short_paths
from rollbook.envs.identity import EnvIdentity
from rollbook.references import without_folders
from rollbook.runs.evaluations import UNNAMED
from rollbook.runs.identity import as_text, describes_env, flattened, shown
from rollbook.text import natural

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

UNNAMED_ENV, ALL_ENVS = "unnamed env", "all envs"
MAX_VALUE = 48
MAX_DETAILS = 3
_FOLDERS = re.compile(r"(?<![\w./)\]-])((file://|~)?/([\w.@+-]+/)+|[A-Z]:\\+([\w.@+-]+\\+)+)(?=\w)")


class Task(NamedTuple):
    """An env, less the wrappers that are part of the method.

    Runs that did not record theirs have no `digests`, only what their config says.
    """

    digests: frozenset[str] = frozenset()
    name: str = ""
    arguments: tuple[str, ...] = ()
    folder: str = ""  # Of the file that defines the env.


def split(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    parts: dict[Key, list[Item]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return parts


def without_paths(value: object) -> str:
    """A value as text, with the short name of each absolute path in it."""
    return _FOLDERS.sub("", as_text(short_paths(value)))


def short_text(value: object) -> str:
    """A value for a label: with no folders, and cut in the middle if it is long."""
    text, half = without_paths(value), MAX_VALUE // 2
    return text if len(text) <= MAX_VALUE else f"{text[:half]}…{text[-half:]}"


def recorded(envs: Sequence[EnvIdentity]) -> bool:
    """Whether these were looked at, and not only named."""
    return any(env.digest != EnvIdentity.named(env.name).digest for env in envs)


def is_mixture(envs: Sequence[EnvIdentity]) -> bool:
    """Whether these are several tasks, be it one after the other or in one batch."""
    members = (member for env in envs for member in env.description.get("members", ()))
    tasks = {EnvIdentity(**member).task for member in members}
    return len(tasks) > 1 or len({env.task for env in envs}) > 1


class Tasks:
    """Matches runs that only name their env, or not even that, with runs that recorded it."""

    def __init__(self, runs: Sequence[RunInfo], series: Sequence[RunSeries]):
        self._envs: dict[Task, Sequence[EnvIdentity]] = {}
        self._meanings: dict[Task, set[Task]] = {}  # The recorded envs that a name has stood for.
        self.trained = {
            run: self._add(run.identity.envs, _claim(run) if _says_it_all(run) else None)
            for run in runs
            if recorded(run.identity.envs)
        }
        for each in series:
            if each.curve and recorded(each.envs):
                named = f"eval_envs.{each.curve.name}" in each.run.config
                is_default = (
                    each.run.config.get("eval_env") and _says_it_all(each.run) and not named
                )
                self._add(each.envs, _claim(each.run, "eval_env") if is_default else None)

        self._namesakes = {
            name: split(own, self.trained.__getitem__)
            for name, own in split(self.trained, lambda run: _claim(run).name).items()
        }
        claims = {run: _claim(run) for run in runs if run not in self.trained}
        self._folders = {
            name: {claim.folder for claim in own} - {""}
            for name, own in split(set(claims.values()), lambda claim: claim.name).items()
        }
        self.trained |= {run: self._match(run, c) for run, c in claims.items() if any(c)}
        everyone = set(self.trained.values())
        default = everyone.pop() if len(everyone) == 1 else Task()
        self.trained |= {run: default for run, claim in claims.items() if not any(claim)}
        self._played = {each: self._task_of(each) for each in series}
        self.names = self._names({*self.trained.values(), *self._played.values()})

    def panels(self, group_by: Sequence[str]) -> dict[Panel, list[RunSeries]]:
        """Grouping by an env, or by its arguments, sets those envs side by side in one panel."""
        env_of = {series: self.names[task] for series, task in self._played.items()}
        if {"env", "env_name"} & set(group_by) and len(set(env_of.values())) > 1:
            env_of = dict.fromkeys(env_of, ALL_ENVS)
        elif any(describes_env(key) and key not in ("env", "wrappers") for key in group_by):
            env_of = {series: self.family(task) for series, task in self._played.items()}

        panels = {}
        for (env, name), own in split(env_of, lambda s: (env_of[s], _own_name(s))).items():
            # Runs that evaluate in one way each can be set side by side, as different groups.
            several = len({(each.run, self._played[each]) for each in own}) < len(own)
            parts = split(own, _way) if several else {(None, None): own}
            for (mode, policy), part in parts.items():
                title = env if not name or env.startswith(f"{name}, ") else f"{name} in {env}"
                mode = mode if any(other != mode for other, _ in parts) else None
                title = ", ".join(filter(None, [title, mode, policy]))
                panels[self._panel(title, env, policy, part)] = part
        order = sorted(panels, key=lambda p: (bool(_own_name(panels[p][0])), natural(p.name)))
        return {panel: panels[panel] for panel in order}

    def played(self, series: RunSeries) -> Task:
        return self._played[series]

    def family(self, task: Task) -> str:
        """The env's name without its arguments."""
        return self._plain_name(task).partition("(")[0]

    def _panel(self, title: str, env: str, policy: str | None, own: Sequence[RunSeries]) -> Panel:
        names = [each.curve.name for each in own if each.curve and each.curve.name]
        modes = {_way(each)[0] for each in own}
        aliases = [self.family(self._played[own[0]])]
        aliases += [_claim(each.run).name for each in own if not _own_name(each)]
        mode = modes.pop() if len(modes) == 1 else None
        return Panel(
            title, env, tuple(dict.fromkeys(aliases)), next(iter(names), None), mode, policy
        )

    def _add(self, envs: Sequence[EnvIdentity], claim: Task | None) -> Task:
        task = Task(frozenset(env.task for env in envs))
        self._envs.setdefault(task, list({env.task: env for env in envs}.values()))
        for name in filter(None, [claim, Task(name=self._plain_name(task))]):
            self._meanings.setdefault(name._replace(folder=""), set()).add(task)
        return task

    def _match(self, run: RunInfo, claim: Task) -> Task:
        """The one recorded env that fits what this run says, or else what it says."""
        folders = self._folders.get(claim.name, set())
        if len(folders) > 1:  # Nothing tells whether those files were alike.
            return claim
        claim = claim._replace(folder="")
        found = self._meanings.get(claim, set())
        namesakes = (
            self._namesakes.get(claim.name, {}) if claim == _claim(run)._replace(folder="") else {}
        )
        if len(found) > 1 or namesakes.keys() - found:
            # Its other settings may tell, as where a script passes one of them to the env.
            differs = run.identity.differences
            twins = {t for t, own in namesakes.items() if not all(differs(o.identity) for o in own)}
            found = twins or found
        return next(iter(found)) if len(found) == 1 else claim

    def _task_of(self, series: RunSeries) -> Task:
        run, trained = series.run, self.trained[series.run]
        if series.curve is None:
            return trained
        if recorded(series.envs):
            return Task(frozenset(env.task for env in series.envs))
        claim = _claim(run, "eval_env")
        if series.envs:
            claim = Task(name=_joined_names(series.envs))
            if claim.name == _claim(run).name:
                return trained
        elif name := _own_name(series):
            claim = Task(name=f"{name}, after training on {self._plain_name(trained)}")
        elif not run.config.get("eval_env"):
            return trained
        elif not claim.name:  # It had no name, so it may differ from env to env.
            claim = Task(name=f"eval_env of {self._plain_name(trained)}")
        return self._match(run, claim)

    def _plain_name(self, task: Task) -> str:
        if task.digests:
            return _joined_names(self._envs[task])
        arguments = f"({', '.join(task.arguments)})" * bool(task.arguments)
        return (task.name or UNNAMED_ENV) + arguments

    def _names(self, tasks: Iterable[Task]) -> dict[Task, str]:
        """Envs that go by one name get what tells them apart."""
        names = {}
        for name, own in split(tasks, self._plain_name).items():
            details = self._details([task for task in own if task.digests])
            folders = [task.folder for task in own if task.folder]
            for task in own:
                detail = details.get(task, "not recorded")
                if task.folder:
                    detail = f"in {_telling_end(task.folder, folders)}"
                names[task] = name + f" [{detail}]" * (len(own) > 1 and bool(detail))
        return names

    def _details(self, tasks: Sequence[Task]) -> dict[Task, str]:
        if len(tasks) < 2:
            return dict.fromkeys(tasks, "")
        facts = {task: _description(self._envs[task][0]) for task in tasks}
        details: dict[Task, tuple[str, ...]] = dict.fromkeys(tasks, ())
        for key in dict.fromkeys(key for own in facts.values() for key in own):
            more = {
                task: (*details[task], f"{key}={own.get(key, 'none')}")
                for task, own in facts.items()
            }
            if len(set(more.values())) > len(set(details.values())):
                details = more
        texts = {task: ", ".join(own[:MAX_DETAILS]) for task, own in details.items()}
        if len(set(texts.values())) < len(tasks):
            texts = {task: "+".join(sorted(task.digests))[:8] for task in tasks}
        return texts


def _says_it_all(run: RunInfo) -> bool:
    """Whether the env's name and arguments in its config are all that made its task."""
    return run.is_ours and not run.config.get("wrappers")


def _claim(run: RunInfo, key: str = "env") -> Task:
    """What a run's config says of its env."""
    settings, given = run.identity.settings, as_text(run.config.get(key) or "")
    if key == "env" and not given and run.identity.envs:
        return Task(name=_joined_names(run.identity.envs))
    if given.startswith("<"):  # Such as <lambda>, which names no env.
        given = ""
    arguments = sorted(
        f"{name.rpartition('env_kwargs.')[2]}={short_text(value)}"
        for name, value in settings.items()
        if describes_env(name) and name not in ("env", "wrappers") and value is not None
        if (name, value) != ("action_repeat", 1)
    )
    name = without_folders(given)
    folder = given.removesuffix(name)[:-1]
    return Task(name=as_text(short_paths(name)), arguments=tuple(arguments), folder=folder)


def _own_name(series: RunSeries) -> str:
    """The name of an evaluation curve, unless it is only its env's."""
    if series.curve is None:
        return ""
    name = series.curve.name or series.curve.label.partition(" (")[0]
    envs = [env.name for env in series.envs] or [_claim(series.run).name]
    return "" if name in (UNNAMED, *envs) else shown(name)


def _way(series: RunSeries) -> tuple[str | None, str | None]:
    """An evaluation's mode and policy."""
    mode, policy = (series.curve.mode, series.curve.policy) if series.curve else (None, None)
    return mode and shown(mode), policy and shown(policy)


def _joined_names(envs: Sequence[EnvIdentity]) -> str:
    names = sorted({shown(env.name) for env in envs})
    if len(names) <= MAX_DETAILS:
        return " + ".join(names)
    return f"{names[0]} + {len(names) - 1:,} other envs"


def _description(env: EnvIdentity) -> Mapping[str, str]:
    """What may tell two tasks apart, as short texts. Digests are cut to six digits."""
    own = {k: v for k, v in env.description.items() if k not in ("task", "wrappers", "spaces")}
    return {
        key.removeprefix("of.").removeprefix("arguments.").removeprefix("attributes."): re.sub(
            r"\b([0-9a-f]{6})[0-9a-f]{2,}\b", r"\1", short_text(value)
        )
        for key, value in flattened({"of": own}).items()
    }


def _telling_end(folder: str, others: Sequence[str]) -> str:
    """The fewest last parts of a path that no other ends in."""
    parts = {each: re.split(r"[/\\]", each) for each in others}
    count = 1
    while sum(own[-count:] == parts[folder][-count:] for own in parts.values()) > 1 and count < len(
        parts[folder]
    ):
        count += 1
    return "/".join(filter(None, parts[folder][-count:]))
