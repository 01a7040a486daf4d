import os

import pytest

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")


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
