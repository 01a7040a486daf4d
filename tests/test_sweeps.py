import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from toys import eventually, needs

import rollbook as rb

ENVS = """
import os
import gymnasium as gym

def fine():
    print("an env that prints")
    return gym.make("CartPole-v1")

def raises():
    raise RuntimeError("no licence")

def dies():
    os._exit(7)
"""
SMALL = "--steps 64 --rollout-steps 8 --hidden 4 --eval-episodes 1 --out sweep"
trains = needs("jax")


def listed(command, *arguments):
    status, out, error = command("sweep", *arguments, "--list", "--json")
    assert status == 0, error
    return {Path(run["settings"]["out"]).name: run["settings"] for run in json.loads(out)["runs"]}


def test_each_algorithm_gets_the_settings_that_it_reads(command):
    arguments = "--algorithms ppo DQN --envs gymnax/A-v1 --seeds 2 --batch-size 8"
    runs = listed(command, *arguments.split(), "--vary", "clip=0.1,0.3", "hidden=[4,4],")
    names = ["ppo-gymnax-A-v1-clip=0.1", "ppo-gymnax-A-v1-clip=0.3", "dqn-gymnax-A-v1"]
    assert list(runs) == [f"{name}-hidden=4x4-seed{seed}" for seed in (0, 1) for name in names]
    assert [run.get("batch_size") for run in runs.values()] == [None, None, 8] * 2


def test_a_file_says_the_same_as_flags_and_flags_win(command):
    Path("study.toml").write_text(
        'Algorithms = ["ppo"]\nenvs = "A"\nseeds = [3, "5-6"]\ngamma = 0.5\n'
        '[vary]\nlearning-rate = [1e-3, "2e-3"]\n'
    )
    flags = "--algorithms ppo --envs A --seeds 3 5-6 --gamma 0.5 --vary learning_rate=1e-3,2e-3"
    assert listed(command, "study.toml") == listed(command, *flags.split(), "--out", "runs/study")
    runs = listed(
        command, "study.toml", "--seeds", "0", "--learning-rate", "1", "--vary", "gamma=0,1"
    )
    assert [(run["gamma"], run["learning_rate"]) for run in runs.values()] == [(0, 1), (1, 1)]


def test_names_stay_inside_the_folder_and_apart(command):
    runs = listed(command, "--algorithms", "ppo", "--envs", "A", "--vary", "init_from=../a,..:a")
    assert len(runs) == 2
    assert {Path(run["out"]).parent.name for run in runs.values()} == {"sweep"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--envs A", "at least one value of algorithms"),
        ("--algorithms ppo --envs A --vary gama=1", "did you mean 'gamma'"),
        ("--algorithms ppo --envs A --vary gamma=1,2", "at most 1"),
        ("--algorithms ppo --envs A --vary tau=0.1,1", "tau cannot take effect in ppo"),
        ("--algorithms ppo --envs A --vary seed=1,2", "cannot be varied"),
        ("--algorithms ppo --envs A --seeds 4-2", "not '4-2'"),
        ("--algorithms ppo pg --envs A --seeds 90000", "the limit is 100,000"),
        ("--algorithms ppo --envs a/x.py:E b/x.py:E", "would both be called"),
        ("--algorithms ppo --envs A --seeds 2 --index 2", "numbered 0 to 1"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_runs(arguments, message, command, tmp_path):
    status, _, error = command("sweep", *arguments.split())
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in error


@trains
def test_failures_stop_nothing_and_a_second_call_does_what_is_left(command):
    Path("envs.py").write_text(ENVS)
    arguments = f"sweep --algorithms pg --seeds 2 {SMALL} --json --envs envs.py:dies envs.py:raises"
    arguments = [*arguments.split(), "envs.py:fine"]
    assert json.loads(command(*arguments, "--index", "2")[1])["runs"][0]["status"] == "trained"
    status, out, progress = command(*arguments, "--jobs", "2")
    runs = json.loads(out)["runs"]
    assert status == 1
    assert [run["status"] for run in runs] == [
        "failed",
        "failed",
        "skipped",
        "failed",
        "failed",
        "trained",
    ]
    assert ("status 7" in runs[0]["error"], "no licence" in runs[1]["error"]) == (True, True)
    assert "[6/6]" in progress
    assert runs[5]["evaluation"]["mean"] == rb.read(runs[5]["path"]).evaluations.returns[-1]
    assert rb.read(runs[5]["path"]).config["seed"] == 1


@trains
def test_a_stopped_sweep_leaves_checkpoints_and_no_process():
    arguments = f"-m rollbook sweep --algorithms pg --envs CartPole-v1 --seeds 2 --jobs 1 {SMALL}"
    run = Path("sweep/pg-CartPole-v1-seed0")
    with subprocess.Popen([sys.executable, *arguments.split(), "--steps", "1b"]) as process:
        eventually(lambda: (run / "run.json").exists() and rb.read(run).state.step)
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, list(Path("sweep").iterdir())) == (143, [run])
    stopped = rb.read(run)
    assert stopped.status == "interrupted"
    steps = stopped.state.step + 64
    same = {"rollout_steps": 8, "hidden": 4, "eval_episodes": 1, "out": "sweep"}
    (outcome,) = rb.sweep(algorithms="pg", envs="CartPole-v1", steps=steps, index=0, **same)
    assert (outcome.status, outcome.steps, rb.read(run).manifest["attempt"]) == (
        "trained",
        steps,
        1,
    )
