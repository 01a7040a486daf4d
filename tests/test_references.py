"""Code that is named by its file is the code that the file holds now."""

import importlib
import sys
from pathlib import Path

import pytest
from toys import zeros

import rollbook as rb
from rollbook.references import resolve

ENV = "import toys\n{imports}\ndef make():\n    {inside}\n    return toys.Scripted([[{pay}]])\n"


@pytest.fixture(autouse=True)
def with_imports_undone(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__file__")):
            del sys.modules[name]


def write(name, text=None, *, pay="pay.PAY", imports="", inside=""):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(ENV.format(**locals()) if text is None else text)


def score(env="env.py:make", **options):
    return rb.evaluate(zeros, env, 1, **options).returns[0]


@pytest.mark.parametrize("name", ["env.py:make", "env:make"])
def test_an_edit_within_the_second_that_keeps_the_size_is_seen(name):
    for pay in (1, 2, 3):
        write("env.py", pay=pay)
        assert score(name) == pay
    assert resolve(name) is resolve(name)


@pytest.mark.parametrize(
    ("neighbour", "where"),
    [
        ("pay.py", {"imports": "import pay"}),
        ("pay.py", {"inside": "import pay"}),
        ("parts/pay.py", {"imports": "from parts import pay"}),
        ("parts/pay.py", {"imports": "from parts.middle import pay"}),
    ],
)
def test_an_edited_neighbour_is_seen_by_every_file_that_imports_it(neighbour, where):
    write("parts/__init__.py", "")
    write("parts/middle.py", "from . import pay")
    write("env.py", **where)
    write("other.py", **where)
    for pay in (1, 2):
        write(neighbour, f"PAY = {pay}")
        assert (score(), score("other.py:make")) == (pay, pay)


def test_an_edited_wrapper_is_seen():
    write("env.py", pay=1)
    for factor in (2, 3):
        write("wrap.py", f"import toys\ndef wrap(env): return toys.ScaleReward(env, {factor})")
        assert rb.collect(zeros, "env.py:make", 1, wrappers=["wrap.py:wrap"]).rewards[0] == factor


def test_a_file_that_the_user_imported_is_used_until_it_is_edited():
    write("pay.py", "PAY = 1")
    write("env.py", imports="import pay")
    write("kept.py", pay=1)
    sys.path.insert(0, str(Path.cwd()))
    _, kept = map(importlib.import_module, ["env", "kept"])
    write("pay.py", "PAY = 100")
    assert (score(), resolve("kept.py:make")) == (100, kept.make)


def test_two_folders_keep_their_own_neighbours():
    for pay in (1, 2):
        write(f"v{pay}/pay.py", f"PAY = {pay}")
        write(f"v{pay}/env.py", imports="import pay")
    assert [score(f"v{pay}/env.py:make") for pay in (1, 2, 1)] == [1, 2, 1]


def test_a_broken_edit_never_falls_back_on_the_old_code():
    write("env.py", pay=1)
    score()
    write("env.py", "def make(:")
    for _ in range(2):
        with pytest.raises(SyntaxError):
            score()


def test_a_file_may_be_named_as_a_module_and_then_by_its_path():
    write("pay.py", "PAY = 1")
    write("parts/env.py", imports="import pay")
    write("parts/__init__.py", "")
    assert (score("parts.env:make"), score("parts/env.py:make")) == (1, 1)
