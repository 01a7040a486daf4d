"""Kills each trainer's example with SIGKILL, runs it again, and checks the run against the env.

python tests/killing_trainers.py FOLDER sb3 sbx skrl torchrl rllib brax brax-sac
"""

import importlib
import json
import os
import runpy
import signal
import sys
from pathlib import Path
from typing import NamedTuple

from running_examples import EXAMPLES, source
from toys import pairs
from witnessed import newest_checkpoint

import rollbook as rb


class Case(NamedTuple):
    library: str | None  # Imported once, before the forks.
    env: str
    steps: int
    checkpoints: str
    kill_at: int  # In steps of one env.
    changes: list
    lost: str = ""


ID = '"Witnessed-v0"'
SB3 = [("1000, ", "150, "), ("eval_env=ENV", "eval_env=lambda: witnessed.Witnessed(True)")]
SB3 += [("n_steps=128", "n_steps=128, n_epochs=1, learning_rate=lambda left: left / 1000")]
BRAX_KILL = """
import counting_envs, time
envs.register_environment("counter", counting_envs.brax_env)
def save(path, steps, *rest, save=ppo.checkpoint.save):  # The kill comes just before a checkpoint.
    if steps == plan["kill_at"]:
        time.sleep(0.7)
        os.kill(os.getpid(), 9)
    save(path, steps, *rest)
ppo.checkpoint.save = save
train ="""
BRAX_SAC = [("\ntrain =", BRAX_KILL)]
BRAX_SAC += [("agents.ppo", "agents.sac"), ('"num_minibatches": 4, "unroll_length": 8', "")]
CASES = {
    "sb3": Case("stable_baselines3", ID, 2048, "runs/sb3/*.zip", 370, SB3, "176 steps"),
    "sbx": Case(
        None,
        ID,
        2048,
        "runs/sb3/*.zip",
        370,
        [*SB3, ("stable_baselines3 import PPO", "sbx import PPO")],
    ),
    "skrl": Case(
        "skrl.agents.torch.ppo",
        ID,
        2048,
        "runs/skrl/*/*/agent_*.pt",
        330,
        [('"write_interval": 128', r'\g<0>, "checkpoint_interval": 128')],
    ),
    "torchrl": Case("torchrl.collectors", ID, 2048, "torchrl.pt", 330, [("% 10", "% 3")]),
    "rllib": Case(
        None,
        "witnessed.Witnessed",
        4000,
        "runs/rllib/0*",
        850,
        [
            (
                "evaluation_duration=4",
                r'\g<0>, evaluation_config={"env_config": {"evaluates": True}}',
            ),
            ("num_epochs=4", "num_epochs=1"),
        ],
    ),
    "brax": Case(None, '"counter"', 8192, "", 6144, [("\ntrain =", BRAX_KILL)], "optimisers"),
    "brax-sac": Case(None, '"counter"', 8192, "", 6144, BRAX_SAC, "critics"),
}
PRELUDE = """
import json, os, witnessed
os.setpgid(0, 0)  # So that the kill takes Ray's processes too.
plan = json.loads(os.environ["WITNESS"]) | {"pid": os.getpid()}
os.environ["WITNESS"] = json.dumps(plan)
"""


def attempt(name, case, kill_at):
    """Run the script, and return what its envs wrote down."""
    plan = {"folder": str(Path.cwd()), "checkpoints": case.checkpoints, "kill_at": kill_at}
    os.environ["WITNESS"] = json.dumps(plan)
    Path("truth").write_text("")
    if name == "rllib":
        status = importlib.import_module("loopback").run([sys.executable, "script.py"]).returncode
    elif pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    else:
        runpy.run_path("script.py", run_name="__main__")
        sys.exit()
    assert status == (-signal.SIGKILL if kill_at else 0), status
    return [json.loads(line) for line in Path("truth").read_text().splitlines()]


def check(name, case):
    example = "with_" + {"sbx": "sb3", "brax-sac": "brax"}.get(name, name)
    script = source(example, case.env, case.steps, changes=case.changes)
    Path("script.py").write_text(PRELUDE + script)
    if case.library:
        importlib.import_module(case.library)
    before = attempt(name, case, case.kill_at)
    killed = rb.read(f"runs/{example}")
    status, seen = killed.status, len(killed.episodes)
    checkpoint = case.checkpoints and newest_checkpoint(".", case.checkpoints)
    after = attempt(name, case, None)

    data = rb.read(f"runs/{example}")
    assert (status, data.status, data.books.balanced) == ("crashed", "finished", True)
    over = {"sb3": 512, "sbx": 512, "rllib": 64}.get(name, 1)  # They end with a whole rollout.
    assert case.steps <= data.books.clock < case.steps + over, data.books
    standing = data.episodes.where(attempt=0)
    rows = data.table("excluded").to_pylist()
    superseded = [
        row for row in rows if row["reason"] == "superseded" and row["evaluation"] is None
    ]
    assert 0 < len(standing) < seen == len(standing) + len(superseded)
    if "brax" in name:  # The env pays t / 4 at its step t, so a length gives the return.
        lengths = data.episodes.lengths
        assert data.episodes.returns.tolist() == (lengths * (lengths + 1) / 8).tolist()
        assert data.scalars["brax/eval/episode_reward"].steps.tolist() == [*range(0, 8193, 2048)]
    else:
        assert pairs(standing) == sorted((r, n) for r, n, newest in before if newest < checkpoint)
        assert pairs(data.episodes.where(attempt=1)) == sorted((r, n) for r, n, _ in after)
    ends = data.table("iterations")["step"].to_pylist()
    assert ends == sorted(set(ends)), ends
    if name == "skrl":
        assert data.scalars["Loss / Value loss"].steps.tolist() == [512, 1024, 1536, 2048]
    assert (data.identity.changes, len(data.identity.envs)) == ((), 1), data.identity
    notes = " ".join(data.state.notes)
    assert case.lost in notes, notes
    assert "went on from" not in notes, notes
    print(f"{name}: {len(data.episodes)} episodes stand, {len(superseded)} are superseded. {notes}")


if __name__ == "__main__":
    paths = [str(EXAMPLES), str(Path(__file__).absolute().parent)]
    sys.path += paths
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, os.environ.get("PYTHONPATH", "")])
    root, *names = sys.argv[1:]
    root = Path(root).absolute()
    for name in names:
        (root / name).mkdir(parents=True)
        os.chdir(root / name)
        check(name, CASES[name])
