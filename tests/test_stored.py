"""Runs that were written in each format version must open, whole, in every later one.

The folders in stored/ are never rewritten. A new version adds its own beside them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from toys import needs

import rollbook as rb

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize(("name", "status"), [("closed", "finished"), ("crashed", "crashed")])
def test_a_run_of_format_1(name, status, monkeypatch):
    monkeypatch.setattr("rollbook.runs.manifest.SILENT_SECONDS", -1)  # A checkout's files are new.
    data = rb.read(STORED / "format-1" / name)
    assert (data.status, data.config, data.books.balanced) == (status, {"seed": 7}, True)
    assert (data.episodes.returns.tolist(), data.episodes.steps.tolist()) == ([1, 5], [0, 3])
    assert data.episodes["cause"].tolist() == ["fell", "timeout"]
    assert (data.episodes.summary().invalid, data.evaluations.returns.tolist()) == (1, [3])
    assert data.scalars["loss"].values.tolist() == [0.5]


@pytest.mark.parametrize("name", ["closed", "crashed"])
def test_a_run_of_format_1_reopens(name):
    shutil.copytree(STORED / "format-1" / name, "run")
    with rb.Run("run", resume=True) as run:
        step = run.step
        run.tracker(1).step(9, True, False)
    data, episodes = rb.read("run"), pd.read_parquet("run/episodes")
    assert (episodes.episode_return.tolist(), episodes.step.tolist()) == ([1, 5, 9], [0, 3, step])
    assert (data.config, data.books.balanced, data.books.open) == ({"seed": 7}, True, 0)
    assert len({*data.episodes.ids, *data.excluded.ids}) == 3 + len(data.excluded)
    assert data.scalars["loss"].values.tolist() == [0.5]


@pytest.mark.parametrize(
    ("name", "ranks", "steps", "returns", "resumed"),
    [
        ("resumed", 1, [0, 3], [1, 22], [1, 102, 200]),
        ("two-ranks", 2, [0, 2, 5, 7], [1, 1, 22, 22], [1, 1, 102, 200, 102, 200]),
    ],
)
def test_a_resumed_run_of_format_1_opens_and_goes_back_to_its_state(
    name, ranks, steps, returns, resumed
):
    stored = STORED / "format-1"
    data = rb.read(shutil.copytree(stored / name, "run"))
    assert (data.episodes.steps.tolist(), data.episodes.returns.tolist()) == (steps, returns)
    assert data.excluded.where(reason="superseded").returns.tolist() == [-1, -1] * ranks
    assert data.books == rb.Books(4 * ranks, finished=3 * ranks, cut=ranks)
    for rank, state in enumerate(json.loads((stored / f"{name}-states.json").read_text())):
        with rb.Run("run", resume=state, rank=rank, world_size=ranks) as run:
            run.tracker(2, continues=True).step([200, 100], [1, 1], [0, 0])
    assert sorted(rb.read("run").episodes.returns) == sorted(resumed)


def test_a_checkpoint_of_format_1():
    policy = rb.load_policy(STORED / "format-1" / "policy.safetensors")
    np.testing.assert_allclose(
        policy(np.array([[1000.0], [1050.0]])), [[152.4091], [152.5756]], rtol=1e-5
    )


@needs("jax")
def test_a_trained_run_of_format_1_goes_on_with_its_replay_and_its_open_episodes():
    shutil.copytree(STORED / "format-1" / "trained", "run")
    result = rb.resume("run", steps=192)
    assert (result.resumed_at, result.steps, result.run.books.balanced) == (96, 192, True)
    assert result.run.excluded.where(reason="cut").steps.min() >= 190
