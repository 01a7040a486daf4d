"""For random streams, the tracker equals a naive loop over envs, to the last bit."""

import math

import numpy as np
import pytest

import rollbook as rb
from rollbook.episodes import block

REDUCERS = {
    "sum": lambda seen: sum_in_order(seen),
    "mean": lambda seen: sum_in_order(seen) / len(seen) if seen else None,
    "max": lambda seen: max(seen, default=None),
    "min": lambda seen: min(seen, default=None),
    "first": lambda seen: seen[0] if seen else None,
    "last": lambda seen: seen[-1] if seen else None,
    "any": any,
}


def sum_in_order(values):
    total = 0.0
    for value in values:
        total += value
    return total


class Naive:
    def __init__(self, width, mode):
        self.mode, self.clock, self.reset_only, self.rows = mode, 0, 0, []
        self.envs = [{"id": env, "rewards": [], "seen": []} for env in range(width)]
        self.next_id = width

    def row(self, env, reward, terminated, truncated, value, idle):
        state, self.clock = self.envs[env], self.clock + 1
        if state.pop("awaits_reset", False) or idle:
            self.reset_only += 1
            return
        state["tick"] = self.clock - 1
        state["rewards"].append(float(reward))
        state["seen"] += [] if value is None else [value]
        if terminated or truncated:
            finite = math.isfinite(sum_in_order(state["rewards"]))
            reason = "partial" if state.get("partial") else None if finite else "invalid"
            self.end(env, "terminated" if terminated else "truncated", reason)
            self.envs[env]["awaits_reset"] = self.mode == "next_step"

    def reset(self, env):
        if self.envs[env]["rewards"]:
            self.end(env, "cut", "cut")
        self.envs[env].update(awaits_reset=False, partial=False)

    def end(self, env, how, reason):
        state = self.envs[env]
        total, length = sum_in_order(state["rewards"]), len(state["rewards"])
        columns = [reduce(state["seen"]) for reduce in REDUCERS.values()]
        row = [state["tick"], state["id"], env, None if total != total else total, length, how]
        self.rows.append((reason, row + columns))
        self.envs[env], self.next_id = (
            {"id": self.next_id, "rewards": [], "seen": []},
            self.next_id + 1,
        )


def as_lists(episodes, with_columns):
    names = ["step", "episode", "env", "episode_return", "length", "end"]
    columns = [episodes[name].tolist() for name in names + list(REDUCERS) * with_columns]
    return [[None if item != item else item for item in row] for row in zip(*columns, strict=True)]


@pytest.mark.parametrize("mode", ["same_step", "next_step", "disabled"])
@pytest.mark.parametrize("seed", range(40))
def test_the_tracker_equals_a_naive_loop_and_the_books_balance(mode, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([1, 2, 5, 70, 130]))
    monkeypatch.setattr(block, "MAX_ROWS", int(rng.choice([1, 3, 16, 1024])))
    monkeypatch.setattr(block, "MIN_BLOCK_CELLS", [0, 40, 4096][seed % 3])
    with_columns, irregular, chance = seed % 2, seed % 4 > 1, rng.choice([0.02, 0.2, 0.6])
    tracker = rb.Tracker(
        width, mode, {name: ("x", name) for name in REDUCERS} if with_columns else {}
    )
    naive, drained, previous = Naive(width, mode), [], np.zeros(width, bool)

    for _ in range(60):
        shape = (int(rng.integers(1, 6)) if rng.random() < 0.2 else 1, width)
        rewards = rng.normal(0, 1e3, shape).astype(rng.choice([np.float32] * 5 + [np.float64]))
        rewards[rng.random(shape) < 0.01] = rng.choice([np.nan, np.inf])
        terminated, truncated = rng.random((2, *shape)) < chance / 2
        for row in range(shape[0] * (not irregular and mode == "next_step")):
            terminated[row] &= ~previous
            truncated[row] &= ~previous
            previous = terminated[row] | truncated[row]
        values, seen = rng.integers(-2, 3, shape) / 3, rng.random(shape) < 0.7
        idle = rng.random(shape) < 0.1 * irregular
        present = rng.random(shape) < (0.7 if irregular and rng.random() < 0.5 else 1)
        orders = [np.flatnonzero(row) for row in present]
        if shape[0] > 1:
            info = {"x": values, "_x": seen}
            tracker.step_block(rewards, terminated, truncated, info, present=present, idle=idle)
        else:
            ids = orders[0] = orders[0] if present.all() else rng.permutation(orders[0])
            tracker.step(
                *(array[0, ids] for array in (rewards, terminated, truncated)),
                {"x": values[0, ids], "_x": seen[0, ids]},
                None if present.all() else ids,
                idle[0, ids] if idle.any() else None,
            )
        for row, order in enumerate(orders):
            for env in order:
                value = values[row, env] if seen[row, env] else None
                cell = (array[row, env] for array in (rewards, terminated, truncated))
                naive.row(env, *cell, value, idle[row, env])

        mask, event = rng.random(width) < 0.3, rng.random()
        if event < 0.05:
            tracker.reset(mask)
            for env in np.flatnonzero(mask):
                naive.reset(env)
        elif event < 0.08:
            tracker.mark_partial(mask)
            for env in np.flatnonzero(mask):
                naive.envs[env]["partial"] = True
        elif event < 0.2:
            drained.append(tracker.drain())

    episodes = rb.Episodes.concat([*drained, tracker.drain()])
    size = None if with_columns else 6
    assert as_lists(episodes, with_columns) == [row[:size] for why, row in naive.rows if not why]
    for reason in ("cut", "partial", "invalid"):
        expected = sorted(row[:size] for why, row in naive.rows if why == reason)
        found = episodes.excluded.where(reason=reason)
        assert (as_lists(found, with_columns) if len(found) else []) == expected
    books = tracker.books()
    assert (books.clock, books.reset_only) == (naive.clock, naive.reset_only)
    assert books.open == sum(len(state["rewards"]) for state in naive.envs)
    assert books.balanced


@pytest.mark.parametrize("seed", range(30))
def test_any_split_of_a_table_merges_to_the_same_summary(seed):
    rng = np.random.default_rng(seed)
    rewards = rng.normal(rng.choice([0, 1e6]), 1, (80, 6))
    rewards[rng.random(rewards.shape) < 0.02] = np.nan
    ends = rng.random(rewards.shape) < 0.3
    tracker = rb.Tracker(6)
    tracker.step_block(rewards, ends, np.zeros_like(ends))
    episodes = tracker.drain()
    whole, parts = episodes.summary(), rng.integers(0, 7, len(episodes))
    assert whole.mean == pytest.approx(episodes.returns.mean(), rel=1e-13)
    assert whole.std == pytest.approx(episodes.returns.std(), rel=1e-12)
    for summaries in (
        [episodes[parts == part].summary() for part in rng.permutation(8)],
        episodes.summaries(np.sort(rng.integers(0, 500, 5))),
        [group.summary() for group in episodes.group_by("env").values()],
    ):
        assert sum(summaries).to_dict() == pytest.approx(whole.to_dict(), rel=1e-11)
