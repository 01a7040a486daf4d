"""Digests follow what the user's code does, and not how it is written or where it lies."""

import linecache
import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import cloudpickle
import pytest

from rollbook.digests import code_digest, stored_value
from rollbook.runs.identity import describe_code

MINE = """
import dataclasses, time
import helper
RATE, BEGAN, CALLS = 0.5, time.time(), []

@dataclasses.dataclass
class Config:
    size: int = 4

def algorithm(x, beta=0.1, *, seed=0):
    CALLS.append(time.time() - BEGAN)
    return [f"{helper.gain(x):.1f}" for _ in range(Config().size)], lambda y: y * beta * RATE

def unrelated():
    return 1
"""
HELPER = "def gain(x):\n    return x + 1\n\ndef unused():\n    return 2\n"
SCRIPT = """
import argparse
import numpy as np
import helper
from rollbook import Run
from rollbook.runs.identity import describe_code
parser = argparse.ArgumentParser()
parser.add_argument("--seed", default=1)
rng, lr, token = np.random.default_rng(2), 0.01, "hf_abcdefghijABCDEFGHIJ0123"
path = "runs/first"
options = dict(cuda=True, wandb_project="mine", log_interval=10, start_time=9)
def main(total_timesteps=100, env="CartPole-v1"):
    return lambda: Run(path, resume=False), helper.gain(lr)
main()
data = dict(path="data/easy")
found = describe_code(None)["digests"]
"""


@pytest.fixture
def project(monkeypatch):
    """Writes files into a new folder, from which they are then imported."""
    folders = []

    def write(edit=("", ""), **files):
        assert edit[0] in "".join(files.values())
        folders.append(folder := Path(f"project{len(folders)}").absolute())
        folder.mkdir()
        for name, text in files.items():
            (folder / f"{name}.py").write_text(text.replace(*edit))
            sys.modules.pop(name, None)
        monkeypatch.syspath_prepend(folder)
        return folder

    yield write
    for name in ("mine", "helper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("edit", "matters"),
    [
        (("    CALLS.append", '    """Words."""\n    print(x)  # More.\n    CALLS.append'), False),
        (("(x, beta=0.1,", "(\n    x: float,\n    beta: float = 1e-1,"), False),
        (
            ("    CALLS.append", "    assert x\n    if x > 9: raise OSError\n    CALLS.append"),
            False,
        ),
        (("seed=0", "seed=3"), False),
        (("return 1", "return 5"), False),
        (("return 2", "return 5"), False),
        (("beta=0.1", "beta=0.2"), True),
        (("0.5, time", "0.6, time"), True),
        (("int = 4", "int = 5"), True),
        (("x + 1", "x - 1"), True),
        (("y * beta", "y / beta"), True),
    ],
)
def test_a_function_is_known_by_what_it_reaches(edit, matters, project):
    project(mine=MINE, helper=HELPER)
    __import__("mine").algorithm(1)
    before = code_digest(__import__("mine").algorithm).digest
    project(edit, mine=MINE, helper=HELPER)
    assert (code_digest(__import__("mine").algorithm).digest != before) == matters


@pytest.mark.parametrize(
    ("edit", "edited"),
    [
        (("default=1", "default=7"), []),
        (("default_rng(2)", "default_rng(3)"), []),
        (("runs/first", "runs/second"), []),
        (("resume=False", "resume=True"), []),
        (("ABCDEFGHIJ0123", "ABCDEFGHIJ4567"), []),
        (("main()\n", "import os\nmain()  # Go.\nprint(f'{lr}')\n"), []),
        (("return 2", "return 5"), []),
        (('"data/easy"', '"data/hard"'), ["the script"]),
        (
            (
                'True, wandb_project="mine", log_interval=10',
                'False, wandb_project="a", log_interval=1',
            ),
            [],
        ),
        (("start_time=9", "start_time=8"), ["the script"]),
        (("0.01", "0.02"), ["the script"]),
        (("main()\n", "print(main(), main())\n"), ["the script"]),
        (("x + 1", "x - 1"), ["helper.py"]),
        (("CartPole-v1", "Acrobot-v1"), ["the script's env ids"]),
        (("=100", "=200"), ["the script's step budget"]),
    ],
)
def test_a_script_is_known_by_what_it_does(edit, edited, project):
    folders = (project(each, train=SCRIPT, helper=HELPER) for each in (("", ""), edit))
    before, after = (
        runpy.run_path(str(folder / "train.py"), run_name="__main__")["found"] for folder in folders
    )
    assert [name for name in before if before[name] != after[name]] == edited


def test_a_script_that_is_too_deep_to_read_is_known_by_its_text(project):
    folders = [project(("0.01", "+".join(n * 600)), train=SCRIPT, helper=HELPER) for n in "12"]
    found = [runpy.run_path(str(each / "train.py"), run_name="__main__") for each in folders]
    assert len({each["found"]["the script"] for each in found}) == 2


def test_digests_are_the_same_on_every_python(project):
    folder = project(mine=MINE, train=SCRIPT, helper=HELPER)
    found = runpy.run_path(str(folder / "train.py"), run_name="__main__")["found"]
    found = found["the script"], code_digest(__import__("mine").algorithm).digest
    assert found == ("65381183fed6dd5d", "5d52d59c7f6a592a")


@pytest.mark.parametrize("edit", [("x + 1", "x * 1000"), ("STEP = 1", "STEP = 1000")])
def test_a_file_that_is_edited_after_its_import_is_not_taken_for_what_runs(edit, project):
    def digests(folder):
        found = runpy.run_path(str(folder / "train.py"), run_name="__main__")["found"]
        return found["helper.py"], code_digest(sys.modules["helper"].gain).digest

    helper = "STEP = 1\ndef gain(x):\n    return STEP + (x + 1) + 77\n"
    folder = project(train=SCRIPT, helper=helper)
    __import__("py_compile").compile(str(folder / "helper.py"))
    __import__("helper")
    (folder / "helper.py").write_text(helper.replace(*edit))
    stale, fresh = digests(folder), digests(project(edit, train=SCRIPT, helper=helper))
    assert stale[0] != fresh[0]
    assert stale[1] != fresh[1]


def test_a_notebook_is_known_by_its_cell_and_what_that_uses(monkeypatch):
    def digests(*cells, last="results.append(act(1))"):
        main = ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", main)
        main.describe_code = describe_code
        for cell in (*cells, f"{last}\nfound = describe_code(None)"):
            name = f"<cell-{hash(cell)}>"
            monkeypatch.setitem(linecache.cache, name, (0, None, cell.splitlines(True), name))
            exec(compile(cell, name, "exec"), vars(main))
        return main.found["digests"]

    def call(text):
        return digests(
            "results, act = [], abs", "def train(path, seed, lr): lambda: Run(path)", last=text
        )

    assert (
        call("train('runs/a', 1, 3)")
        == call("train('runs/b', 2, 3)")
        != call("train('runs/a', 1, 4)")
    )
    assert call("for i in [0]: train(f'a/{i}', i, 3)") == call(
        "for i in [1]: train(f'b/{i}', i, 3)"
    )
    assert call("for i in [0]: train('a', i, i)") != call("for i in [1]: train('a', i, i)")
    first = digests("results, scale = [], 2", "def act(x): return x * scale")
    assert first == digests(
        "results, scale = [5], 2", "def act(x):\n  return x * scale  # Up.", "a = 1"
    )
    assert first != digests("results, scale = [], 3", "def act(x): return x * scale")
    assert first != digests("results, scale = [], 2", "def act(x): return x + scale")


def test_a_command_is_a_script_too():
    def digest(text):
        ending = "\nfrom rollbook.runs.script import *\nprint(script_digests()[0][SCRIPT])"
        return subprocess.check_output([sys.executable, "-c", text + ending, "an argument"])

    assert (
        digest("seed = 1; abs(seed + 1)")
        == digest("seed = 2\nabs(seed+1)")
        != digest("seed = 1; abs(seed - 1)")
    )


def test_a_function_is_the_same_after_cloudpickle():
    def schedule(start):
        return lambda left: start * left + len(os.sep)

    sent = pickle.loads(cloudpickle.dumps(schedule(0.1)))
    assert stored_value(sent) == stored_value(schedule(0.1)) != stored_value(schedule(0.2))
