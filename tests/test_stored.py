"""Runs that were written in each format version must open, whole, in every later one.

The folders in stored/ are never rewritten. A new version adds its own beside them.
"""

from pathlib import Path

import numpy as np
import pytest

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


def test_a_checkpoint_of_format_1():
    policy = rb.load_policy(STORED / "format-1" / "policy.safetensors")
    np.testing.assert_allclose(
        policy(np.array([[1000.0], [1050.0]])), [[152.4091], [152.5756]], rtol=1e-5
    )
