"""Named evaluations: what each is of, and which of them form one curve."""

import functools
import inspect
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from rollbook.envs.identity import EnvIdentity
from rollbook.episodes.devices import is_jax, is_torch, to_host
from rollbook.episodes.table import Episodes
from rollbook.runs.state import RunState
from rollbook.sinks.update import Evaluation
from rollbook.trees import tree_leaves

UNNAMED = "evaluation"


def policy_name(policy: object) -> str | None:
    """A label, and after an @ a digest of the weights where they can be found.

    A policy may give its own `label`, and its weights as `params` or by `state_dict()`.
    """
    if policy is None or isinstance(policy, str):
        return policy
    while isinstance(policy, functools.partial):
        policy = policy.func
    owner = policy.__self__ if inspect.ismethod(policy) else policy
    label = getattr(policy, "label", None)
    if not isinstance(label, str):
        label = getattr(policy, "__qualname__", type(policy).__name__).rpartition("<locals>.")[2]
    if label == "<lambda>" and inspect.isfunction(policy):
        code = policy.__code__
        constants = [each for each in code.co_consts if not inspect.iscode(each)]
        label = f"lambda {zlib.crc32(repr((code.co_code, code.co_names, constants)).encode()):08x}"
    state_dict = getattr(owner, "state_dict", None)
    weights = state_dict() if callable(state_dict) else getattr(owner, "params", None)
    return f"{label}@{digest}" if (digest := weights_digest(weights)) else label


def weights_digest(weights: object) -> str | None:
    """Of the arrays in nested dicts and tuples. None if there are none."""
    checksum = None
    for leaf in tree_leaves(weights):
        if isinstance(leaf, np.ndarray) or is_torch(leaf) or is_jax(leaf):
            checksum = zlib.crc32(to_host(leaf).tobytes(), checksum or 0)
    return None if checksum is None else f"{checksum:08x}"


class _About(NamedTuple):
    """What all the rows of one evaluation have in common."""

    step: int
    time: float
    name: str | None
    mode: str | None
    env: str | None
    policy: str
    weights: str
    rank: int

    @classmethod
    def of(cls, episodes: Episodes) -> "_About":
        rows = episodes.rows if len(episodes) else episodes.excluded.rows
        first = {name: values[:1].tolist()[0] for name, values in rows.items() if len(values)}
        policy, _, weights = (first.get("eval_policy") or "").partition("@")
        named = first.get("eval_name"), first.get("mode"), first.get("eval_env")
        when = first.get("step", 0), first.get("time", 0.0)
        return cls(*when, *named, policy, weights, first.get("rank", 0))


def each_evaluation(episodes: Episodes) -> list[Episodes]:
    """In the order in which they were made."""
    found = episodes.group_by("evaluation", with_excluded=True).values()
    return sorted(found, key=lambda each: _About.of(each)[:2])


def _label(name: str, *details: str | None) -> str:
    return f"{name} ({', '.join(filter(None, details))})" if any(details) else name


class CurveNames:
    """Names evaluations as they come, for sinks, which cannot wait to see them all."""

    def __init__(self) -> None:
        self._envs: dict[str, str | None] = {}  # The digest that each name first had.
        self._modes: dict[str, str | None] = {}  # The first under each name.
        self._first: dict[tuple[str, str | None], str] = {}  # The first policy of each curve.

    def default_name(self, env: EnvIdentity | None) -> str:
        """The env's, numbered if another env has it already."""
        name, digest = (env.name, env.digest) if env else (UNNAMED, None)
        unique, number = name, 1
        while self._envs.get(unique, digest) != digest:
            unique = f"{name} #{(number := number + 1)}"
        return unique

    def label(self, episodes: Episodes, main: str | None) -> str:
        """Empty for the run's main curve."""
        about = _About.of(episodes)
        if about.name is None:
            return ""
        self._envs.setdefault(about.name, about.env)
        other_mode = self._modes.setdefault(about.name, about.mode) != about.mode
        other_policy = (
            self._first.setdefault((about.name, about.mode), about.policy) != about.policy
        )
        policy = about.policy if other_policy else None
        label = _label(about.name, about.mode if other_mode else None, policy)
        return "" if label == main else label

    def evaluation(self, episodes: Episodes, main: str | None) -> Evaluation:
        return Evaluation(*_About.of(episodes)[:2], episodes, self.label(episodes, main))


class Curve(NamedTuple):
    """One policy's evaluations of one name and mode, over a run."""

    name: str | None  # None where the rows have none, as those of format 1.
    mode: str | None
    policy: str | None  # Only where the run evaluated several.
    envs: tuple[str, ...]  # Digests. A name that the user chose may cover several.
    label: str
    replaced: int  # Evaluations left out, as a later one at their step stands for them.


class _HasEvaluations(Protocol):
    state: RunState

    @property
    def evaluations(self) -> Episodes: ...


Played = list[tuple[_About, Episodes]]


def curves(data: _HasEvaluations) -> dict[Curve, Episodes]:
    """A run's evaluations by curve, the main one first. Nothing unlike is in one curve."""
    played = [(_About.of(each), each) for each in each_evaluation(_standing(data.evaluations))]
    main, repeats = data.state.main_evaluation, Counter[tuple[object, ...]]()
    places = [(about.step, about.mode, about.rank) for about, _ in played if about.name is None]
    alone = len(set(places)) == len(places)
    by_name: dict[tuple[str | None, str | None, int], Played] = {}
    for about, episodes in played:
        name, place = about.name, 0
        if name is None and alone:  # A run of format 1 that went on in a later one.
            name = main
        elif name is None:  # They may have been of any env, so they go by their order at each step.
            repeats[key := (about.step, about.mode, about.rank)] += 1
            place = repeats[key]
        by_name.setdefault((name, about.mode, place), []).append((about, episodes))

    found = {}
    for (name, mode, place), own in sorted(by_name.items(), key=lambda item: item[0][0] != main):
        several_modes = any(key[0] == name and key[1] != mode for key in by_name)
        title = (name or UNNAMED) + f" #{place}" * bool(place)
        for policy, part in _by_policy(own).items():
            kept = _last_at_each_step(part)
            envs = tuple(dict.fromkeys(about.env for about, _ in kept if about.env))
            label = _label(title, mode if several_modes else None, policy)
            curve = Curve(name, mode, policy, envs, label, len(part) - len(kept))
            found[curve] = Episodes.concat(episodes for _, episodes in kept)
    return found


def _standing(evaluations: Episodes) -> Episodes:
    excluded = evaluations.excluded
    live = excluded[excluded["reason"] != "superseded"]
    return Episodes(evaluations.rows, live.rows, evaluations.context)


def _by_policy(played: Played) -> dict[str | None, Played]:
    """Rows of format 1 name none, and go with the first policy that the run went on with."""
    first = next((about.policy for about, _ in played if about.name), "")
    parts: dict[str | None, Played] = {}
    for about, episodes in played:
        parts.setdefault(about.policy if about.name else first, []).append((about, episodes))
    return parts if len(parts) > 1 else {None: played}


def _last_at_each_step(played: Played) -> Played:
    """With those of other ranks, of other envs, and of the very same weights."""

    def place(about: _About) -> Iterable[object]:
        return about.step, about.rank, about.env

    last = {place(about): about for about, _ in played}
    return [
        (about, episodes)
        for about, episodes in played
        if about is last[place(about)] or "" != about.weights == last[place(about)].weights
    ]
