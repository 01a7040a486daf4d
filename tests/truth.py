"""Plays generated setups, and compares all that Rollbook reports with what the witnesses saw.

`python tests/truth.py 20000` runs that many, and prints how they came out.
"""

import argparse
import collections
import math
import os
import random
import sys
import tempfile
import traceback
import warnings
from contextlib import ExitStack

import numpy as np
import pyarrow.parquet as pq
from setups import Setup
from toys import HAS_MODES, zeros
from witness import episodes_in

import rollbook as rb

COLUMNS = {"game": "first"}  # Only a reset's info has it.
STEPS = 60
SEEDS_APART = 100


def truths(setup, logs, level="mark"):
    """Each env's episodes."""
    pays = [part.pay for part in setup.scored_vector_parts] if level == "mark" else []

    def pay(reward):
        for each in pays:
            reward = each(reward) if each else math.nan
        return float(reward)

    return [episodes_in(log, level, pay) for log in logs]


def with_the_loops_limit(envs):
    """Two resets at a length that no episode passes show a time limit."""
    episodes = [episode for env in envs for episode in env]
    longest = max((episode.length for episode in episodes), default=0)
    capped = [e for e in episodes if e.length == longest and e.whole and e.end in ("cut", "open")]
    if len({e.cut_by // SEEDS_APART for e in capped if e.cut_by is not None}) > 1:
        for episode in capped:
            episode.end = "truncated"
    return envs


def rows_of(table):
    if not len(table):  # A run has its columns from its first whole episode on.
        return []
    games = [None if game is None or game != game else int(game) for game in table["game"].tolist()]
    return list(
        zip(table.returns.tolist(), table.lengths.tolist(), table["end"], games, strict=True)
    )


def same(row, episode, with_game=True):
    total, length, end, game = row
    close = math.isnan(episode.total) or math.isclose(
        total, episode.total, rel_tol=1e-5, abs_tol=1e-5
    )
    ends = end == episode.end or (episode.in_doubt and end == "terminated")
    return close and ends and length == episode.length and (game == episode.game or not with_game)


def check_label(setup, shaped, agrees):
    """`agrees(level, ...)` says whether the rows are that level's episodes."""
    home_made = setup.batch in ("listed", "hidden") and setup.mode == "same_step"
    tells_games = setup.gives_finals or not home_made  # Otherwise resets' infos are dropped.
    assert agrees("mark", tells_games), "the rows are not the episodes that were played"
    below = [*setup.parts[: setup.mark], *setup.scored_vector_parts]
    if shaped:
        # An ending at the very step of a death cannot be told from one that is due to it.
        deaths = setup.tells_lives and any(
            p.kind == "ends" or "Dying" in p.name for p in setup.parts
        )
        hidden = setup.batch == "hidden" and any(p.kind == "ends" for p in setup.parts)
        assert deaths or hidden or any(p.kind == "shapes" for p in below), "labelled shaped"
    elif setup.batch != "hidden":  # There, the vector env is the bottom.
        assert agrees("bottom", False), "the scores are shaped, and not labelled so"


def check_stream(setup, table, logs, *, by_loop=False, may_lack=0):
    """The rows of each env are its episodes, in order, but for up to `may_lack` at the end."""

    def agrees(level, with_game):
        envs = truths(setup, logs, level)
        for number, episodes in enumerate(with_the_loops_limit(envs) if by_loop else envs):
            rows = rows_of(table.where(env=number))
            true = [each for each in episodes if each.scores or (each.in_doubt and each.whole)]
            lacking = may_lack + (bool(true) and true[-1].in_doubt)
            if not len(true) - lacking <= len(rows) <= len(true):
                return False
            # `learn` makes the first reset before any callback can see what that pays underneath.
            unseen = setup.way == "sb3" and level == "bottom"
            pairs = list(zip(rows, true, strict=False))[unseen:]
            if not all(same(*pair, with_game) for pair in pairs):
                return False
        return True

    check_label(setup, table.summary().shaped, agrees)


def check_evaluation(setup, table, logs, count):
    """Row k is the first whole episode that began under the k-th seed."""

    def agrees(level, with_game):
        firsts = {}
        for episode in (each for env in truths(setup, logs, level) for each in env):
            if episode.scores or (episode.in_doubt and episode.whole):
                firsts.setdefault(episode.seed, episode)
        true = [firsts[seed] for seed in sorted(firsts)][:count]
        pairs = zip(rows_of(table), true, strict=False)
        return len(true) == count and all(same(*pair, with_game) for pair in pairs)

    assert table.ids.tolist() == list(range(count))
    check_label(setup, table.summary().shaped, agrees)


def check_stored(data):
    assert data.books.balanced
    returns, summary = data.episodes.returns, data.episodes.summary()
    stored = pq.read_table(data.path / "episodes")["episode_return"].to_pylist()
    assert sorted(stored) == sorted(returns.tolist())
    assert summary.count == len(returns)
    assert summary.mean is None or math.isclose(summary.mean, returns.mean(), abs_tol=1e-9)
    assert summary.cut == len(data.excluded.where(reason="cut"))


def track(setup, env):
    rng = random.Random(setup.seed)
    cap, resets = rng.randint(3, 9), iter(range(0, 10**6, SEEDS_APART))
    single, sb3 = setup.batch == "single", setup.batch in ("dummy", "subproc")
    masks = HAS_MODES and not (single or sb3)

    def reset(mask=None):
        if sb3:
            env.seed(next(resets))
            return env.reset()
        return env.reset(seed=next(resets), options=None if mask is None else {"reset_mask": mask})

    with rb.Run("run", tensorboard=False) as run:
        env = run.track(env, COLUMNS)
        reset()
        ages = np.zeros(setup.num_envs, int)
        for _ in range(STEPS):
            result = env.step(0 if single else np.zeros(setup.num_envs, int))
            done = np.atleast_1d(result[2] if sb3 else result[2] | result[3])
            ages = (ages + 1) * ~done
            if setup.mode == "disabled" and done.any():
                reset(done.copy() if masks else None)
            if setup.loop == "cap" and ages.max() >= cap:
                capped = ages >= cap if masks and rng.random() < 0.5 else None
                reset(None if capped is None else capped.copy())
                ages *= False if capped is None else ~capped
            elif setup.loop in ("resets", "masked") and rng.random() < 0.06:
                first = np.arange(setup.num_envs) == 0
                reset(first if masks and setup.loop == "masked" else None)
            if rng.random() < 0.05:
                run.flush()
    check_stored(data := rb.read("run"))
    assert data.books.clock == STEPS * setup.num_envs
    check_stream(setup, data.episodes, setup.logs, by_loop=True)


def evaluate(setup, env):
    count, options = 2 * setup.num_envs + 1, {"num_envs": setup.num_envs, **setup.options()}
    if setup.way == "evaluate":
        table = rb.evaluate(zeros, env, count, columns=COLUMNS, step_cap=999, **options)
    else:
        with rb.Run("run", tensorboard=False) as run:
            run.evaluate(zeros, env, episodes=count, columns=COLUMNS, step_cap=999, **options)
        table = rb.read("run").evaluations
    check_evaluation(setup, table, setup.logs, count)


def collect(setup, env):
    whole = setup.seed % 2
    mode = "complete_episodes" if whole else "truncate_episodes"
    options = {"num_envs": setup.num_envs, "columns": COLUMNS, "step_cap": 999, **setup.options()}
    rollout = rb.collect(zeros, env, STEPS, batch_mode=mode, **options)
    table = rollout.episodes
    assert len(rollout) == STEPS or (whole and len(rollout) == table.lengths.sum() >= STEPS)
    for number, length in zip(table.ids, table.lengths, strict=True):
        own = rollout.episode == number
        assert rollout.t[own].tolist() == list(range(length))
        assert (rollout.terminated | rollout.truncated)[own][-1]
    check_stream(setup, table, setup.logs, may_lack=999 if whole else 1)


def train(setup, env):
    count = 3 * (setup.batch in ("function", "registered"))
    result = rb.train(
        "dqn",
        env,
        steps=STEPS * setup.num_envs,
        num_envs=setup.num_envs,
        rollout_steps=20,
        learning_starts=10**4,  # No update, and so nothing to compile for it.
        buffer_size=300,
        hidden=4,
        eval_every=0,
        eval_episodes=count,
        columns=COLUMNS,
        step_cap=999,
        progress=False,
        tensorboard=False,
        **setup.options(),
    )
    check_stored(result.run)
    check_stream(setup, result.episodes, setup.logs[: setup.num_envs])
    if count:
        check_evaluation(setup, result.run.evaluations, setup.logs[setup.num_envs :], count)


def sb3(setup, env):
    from stable_baselines3 import DQN

    from rollbook.integrations.sb3 import RollbookCallback

    judge = (lambda: setup.maker()()) if not setup.vector_parts and setup.seed % 2 else None
    every = {"eval_every": 10**6, "eval_episodes": 3} if judge else {}
    model = DQN(
        "MlpPolicy", env, buffer_size=300, learning_starts=999, policy_kwargs={"net_arch": []}
    )
    with rb.Run("run", tensorboard=False) as run:
        callback = RollbookCallback(run, judge, columns=COLUMNS, **every)
        model.save = lambda file: None
        model.learn(STEPS * setup.num_envs, callback)
    check_stored(data := rb.read("run"))
    check_stream(setup, data.episodes, setup.logs[: setup.num_envs])
    if judge:
        check_evaluation(setup, data.evaluations, setup.logs[setup.num_envs :], 3)


WAYS = {"run.evaluate": evaluate} | {f.__name__: f for f in (track, evaluate, collect, train, sb3)}


def fair_refusal(setup):
    """The words that name the cause, if this setup is one that may be refused."""
    causes = []
    if setup.way == "train" and any(part.kind == "normaliser" for part in setup.parts):
        causes.append("keeps statistics")
    unseen = setup.batch == "hidden" or (setup.mode == "disabled" and setup.way != "track")
    if not setup.declared and unseen:
        causes.append("autoreset=")
    return causes


def outcome(seed):
    """(the setup, "true" or "refused"). Anything else raises."""
    setup, before = Setup.draw(seed), os.getcwd()  # noqa: PTH109
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        os.chdir(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(os.chdir, before)
        env = setup.env()
        stack.callback(getattr(env, "close", lambda: None))
        try:
            WAYS[setup.way](setup, env)
        except rb.InputError as error:
            if any(cause in str(error) for cause in fair_refusal(setup)):
                return setup, "refused"
            raise
    return setup, "true"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="The seed of the first setup.")
    arguments, tally = parser.parse_args(), collections.Counter()
    for seed in range(arguments.first, arguments.first + arguments.count):
        try:
            setup, verdict = outcome(seed)
        except Exception as error:  # noqa: BLE001 - Each is a finding.
            setup, place = Setup.draw(seed), traceback.extract_tb(error.__traceback__)[-1]
            verdict = "unfairly refused" if isinstance(error, rb.InputError) else "wrong"
            print(f"{setup}\n    {error!r:.200} at {place.name}:{place.lineno}", flush=True)
        kind = "unusual" if fair_refusal(setup) else "ordinary"
        tally.update([(kind, verdict), (setup.way, verdict), (setup.batch, verdict)])
    for (what, verdict), count in sorted(tally.items()):
        print(f"{what:14}{verdict:18}{count:7,}")
    return any(verdict not in ("true", "refused") for _, verdict in tally)


if __name__ == "__main__":
    sys.exit(main())
