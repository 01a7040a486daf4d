import os
import sys
from pathlib import Path

import pytest

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")
VENVS = Path(__file__).parent.parent / ".venvs"
os.environ["XDG_CACHE_HOME"] = str(VENVS / "cache")  # For compiled programs.

# Slow files that do not depend on the pins. `make test` gives each to one environment with JAX.
SHARES = {
    "latest": "export off_policy on_policy project ranks reopening replay resume sweeps train "
    "trainers video",
    "pinned": "algorithms",
}


def pytest_collection_modifyitems(items):
    here = Path(sys.prefix).name
    if not os.environ.get("ROLLBOOK_SHARED_TESTS") or here not in SHARES:
        return
    (other,) = SHARES.keys() - {here}
    for item in items:
        reasons = [mark.kwargs["reason"].split() for mark in item.iter_markers("skipif")]
        modules = [module for first, *rest in reasons if first == "needs" for module in rest]
        runs_there = all(any(VENVS.glob(f"{other}/lib/*/site-packages/{m}")) for m in modules)
        if runs_there and item.path.stem.removeprefix("test_") in SHARES[other].split():
            item.add_marker(pytest.mark.skip(f"runs in {other}"))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    """Runs `rollbook ...` in this process: (exit status, stdout, stderr)."""
    from rollbook.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(each) for each in arguments])
        return status, *capsys.readouterr()

    return run
