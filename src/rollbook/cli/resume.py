"""Go on with a run from its last checkpoint, or extend a finished one."""

import argparse

from rollbook.cli.flags import add_settings, given_settings
from rollbook.cli.train import report
from rollbook.settings import PER_ATTEMPT, PERMISSIONS

MAY_HOLD_SECRETS = "env_kwargs", "wrappers", "eval_envs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="RUN")
    add_settings(parser, (*PER_ATTEMPT, *PERMISSIONS, *MAY_HOLD_SECRETS), defaults=False)
    parser.epilog = (
        "A setting that is not given stays as the run had it. Secrets are not stored, so give "
        "again any env argument, wrapper or held-out env that held one."
    )


def run(arguments: argparse.Namespace) -> None:
    from rollbook.training.train import resume

    result = resume(arguments.path, **given_settings(arguments))
    report(result, arguments.json)
