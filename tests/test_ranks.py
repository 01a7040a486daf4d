import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from played import (
    COLUMNS,
    assert_same_curves,
    assert_same_rows,
    crashed_copy,
    curves,
    files,
    play,
    through_json,
)
from running_examples import EXAMPLES
from toys import eventually, needs

import rollbook as rb
from rollbook.runs import compact, feed
from rollbook.runs.folder import TABLES

RETURNS = "charts/episodic_return"


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(feed, "POLL_SECONDS", 0.02)


def ranks(path="run", count=2, resume=None, **options):
    states = resume if isinstance(resume, list) else [resume] * count
    return [
        rb.Run(path, rank=r, world_size=count, resume=states[r], **options) for r in range(count)
    ]


def close(runs):
    for run in runs:
        run.close()


def test_ranks_interleave_by_time_then_env_whether_live_crashed_or_closed():
    runs = ranks()
    for run in reversed(runs):
        tracker = run.tracker(2)
        for reward in (1, 9):
            tracker.step([reward, 0], [1, 0], [0, 0])
        run.log({"loss": run.rank})
        run.end_iteration()
        run.flush()
    views = [rb.read("run"), rb.read(crashed_copy("run", "crashed"))]
    runs[0].close()
    views.append(rb.read("run"))
    runs[1].close()
    views.append(rb.read("run"))
    assert [data.status for data in views] == ["running", "crashed", "running", "finished"]
    for data in views:
        episodes = data.episodes
        assert (episodes.steps.tolist(), episodes.envs.tolist()) == ([0, 2, 4, 6], [0, 2, 0, 2])
        assert (episodes.last(2).summary().mean, len(set(episodes.ids))) == (9, 4)
        assert (data.books.clock, data.books.balanced) == (8, True)
        assert data.scalars["loss"].steps.tolist() == [8, 8]
    assert pd.read_parquet("run/episodes")["rank"].tolist() == [0, 1, 0, 1]
    drawn = curves("run")
    assert drawn[RETURNS] == [(0, 1), (2, 1), (4, 9), (6, 9)]
    assert (drawn["iteration/return_mean"], drawn["iteration/episodes"]) == ([(8, 5)], [(8, 4)])
    assert (drawn["loss"], drawn["rank-1/loss"]) == ([(8, 0)], [(8, 1)])
    assert sum(map(bool, files("run").values())) == len(TABLES) + 2


@pytest.mark.parametrize("seed", range(3))
def test_uneven_ranks_give_the_rows_of_one_tracker_over_all_their_envs(seed):
    rng = np.random.default_rng(seed)
    widths, lengths = rng.integers(1, 5, 3), rng.integers(0, 40, 3)
    owners = np.repeat(range(3), widths)
    rewards, ends = rng.normal(size=(40, len(owners))), rng.random((40, len(owners))) < 0.3
    whole = rb.Tracker(len(owners))
    whole.step_block(rewards, ends, ends, present=np.arange(40)[:, None] < lengths[owners])
    runs = ranks(count=3)
    for run, width, length in zip(runs, widths, lengths, strict=True):
        tracker = run.tracker(width)
        for rows in np.array_split(np.arange(length), 4):
            tracker.step_block(*(a[rows][:, owners == run.rank] for a in (rewards, ends, ends)))
            run.flush()
    live, expected = rb.read("run"), whole.drain()
    close(rng.permutation(runs))
    for data in (live, rb.read("run")):
        for name in ("step", "env", "episode_return", "length"):
            np.testing.assert_array_equal(data.episodes[name], expected[name])
        assert data.books.balanced
        assert data.state.early_until == expected.context.early_until
    assert [step for step, _ in curves("run")[RETURNS]] == expected.steps.tolist()


@pytest.mark.parametrize("ending", ["closed", "crashed", "half closed"])
def test_resumed_ranks_equal_ones_never_stopped(ending, monkeypatch):
    monkeypatch.setattr(compact, "CHUNK_ROWS", 8)

    def attempt(path, resume, *stops):
        runs, states = ranks(path, resume=resume), []
        for run in runs:
            tracker = run.tracker(2 + run.rank, "next_step", COLUMNS, continues=True)
            play(run, tracker, *stops[:2], seed=run.rank)
            states.append(through_json(run.state_dict()))
            play(run, tracker, stops[1], stops[-1] + run.rank * (len(stops) - 2), seed=run.rank)
            run.flush()
        return runs, states

    close(attempt("whole", None, 0, 70)[0])
    path, states = "run", "restart"
    for stops in ((0, 20, 45), (20, 40, 60)):
        runs, states = attempt(path, states, *stops)
        close(runs[:1] * (ending == "half closed"))
        path = path if ending == "closed" else crashed_copy(path, f"{path}+")
        close(runs)
    close(attempt(path, states, 40, 70)[0])
    assert_same_rows(path, "whole")
    assert_same_curves(path, "whole")
    episodes = pd.read_parquet(f"{path}/episodes")
    assert episodes.episode.is_unique
    assert episodes.groupby("rank").attempt.max().tolist() == [2, 2]


def test_rank_0s_sinks_get_all_ranks_rows_as_they_come_and_each_once():
    class Noting:
        def write(self, update):
            noted.extend(update.episodes.steps.tolist())

        def close(self):
            pass

    def attempt(states, expected):
        runs = ranks(resume=states, sinks=[Noting(), "csv"])
        for run in runs:
            run.tracker(1).step_block(*np.ones((3, 2, 1)))
        states = [run.state_dict() for run in runs]
        eventually(lambda: len(noted) == expected == len(curves("run").get(RETURNS, ())))
        close(runs)
        return states

    noted = []
    attempt(attempt(None, 4), 8)
    assert noted == pd.read_csv("run/csv/episodes.csv").step.tolist() == list(range(8))


def test_what_ranks_log_at_one_step_is_in_their_order_wherever_commits_fall():
    runs = ranks()
    for run in runs:
        run.tracker(1).step(1, True, False)
        if run.rank == 0:
            run.flush()
        run.log({"loss": run.rank})
    close(runs)
    assert pd.read_parquet("run/scalars").value.tolist() == [0, 1]


def test_a_rank_may_come_after_another_has_gone():
    for resume in (None, True):
        for rank, status in ((1, "failed"), (0, "finished")):
            run = rb.Run("run", {"seed": rank}, rank=rank, world_size=2, resume=resume)
            run.tracker(1).step(rank, True, False)
            run.close(status)
    data = rb.read("run")
    assert (data.status, data.config) == ("failed", {"seed": 0})
    assert pd.read_parquet("run/episodes").episode_return.tolist() == [0, 1, 0, 1]
    assert data.episodes["attempt"].tolist() == [0, 0, 1, 1]


def test_what_does_not_fit_a_run_of_ranks_is_named(monkeypatch):
    runs = ranks()
    state = runs[0].state_dict()
    with pytest.raises(rb.InputError, match="'rank' is reserved"):
        runs[0].tracker(1, columns={"rank": "last"})
    with pytest.raises(rb.InputError, match=r"another process is writing .* as rank 1"):
        rb.Run("run", rank=1, world_size=2, resume=True)
    close(runs)
    before = files("run")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for options, message in [
        ({"rank": 1, "world_size": 2}, "already holds a run"),
        ({}, "pass rank and world_size"),
        ({"resume": True}, "world_size=2, not 1"),
        ({"rank": 1, "world_size": 2, "resume": state}, "rank 1 must save its own"),
        ({"rank": 1}, "below world_size"),
        ({"rank": "0", "world_size": "2"}, "whole number"),
    ]:
        with pytest.raises(rb.InputError, match=message):
            rb.Run("run", **options)
    assert files("run") == before


def test_a_script_that_opens_a_run_on_rank_0_alone_gets_a_whole_run(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "8")
    with rb.Run("run") as run:
        run.tracker(1).step(5, True, False)
    assert pd.read_parquet("run/episodes").episode_return.tolist() == [5]


@needs("torchrl")  # It is slow to start, so only where torch is tested at its newest.
def test_two_ranks_under_torchrun_share_a_run_and_resume_it():
    for iterations in (7, 10):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--rdzv-backend=static", "--master-addr=127.0.0.1", f"--master-port={port}"]
        command += [EXAMPLES / "with_torchrun.py", str(iterations)]
        subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
    data, episodes = rb.read("runs/ranks"), pd.read_parquet("runs/ranks/episodes")
    assert (data.status, data.books.clock, data.books.balanced) == ("finished", 10 * 128 * 8, True)
    assert (episodes.step.diff()[1:] > 0).all()
    assert (episodes.step % 8 == episodes.env).all()
    assert (set(episodes.env), episodes.episode.is_unique) == (set(range(8)), True)
    assert ((episodes.iteration >= 5) == episodes.attempt).all()
    assert set(data.excluded.where(reason="superseded")["rank"]) == {0, 1}
    assert curves("runs/ranks")[RETURNS] == list(
        zip(episodes.step, episodes.episode_return, strict=True)
    )
    assert not Path("runs/ranks/journal").exists()
