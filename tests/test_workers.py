import os
import sys
from pathlib import Path

import loopback
import pytest
from toys import needs

pytestmark = needs("jax", "ray")
TESTS = Path(__file__).parent


@pytest.mark.parametrize("scene", ["private", "cluster"])
def test_on_a_real_ray(scene, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS.parent / "examples"), prepend=os.pathsep)
    done = loopback.run(
        [sys.executable, TESTS / "on_ray.py", scene], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-6000:]


def test_a_cluster_without_workers_is_refused(command):
    assert "without workers" in command("train", "ppo", "CartPole-v1", "--ray-address", "x:1")[2]
