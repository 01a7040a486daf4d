"""Train an agent, and record every episode in a run folder."""

import argparse
from typing import TYPE_CHECKING

from rollbook.cli.flags import ENV_HELP, add_settings, given_settings
from rollbook.cli.output import print_json, print_notes, print_rows
from rollbook.settings import ALGORITHMS

if TYPE_CHECKING:
    from rollbook.training.attempt import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "algorithm", metavar="ALGO", help=f"{', '.join(ALGORITHMS)}, or file.py:name."
    )
    parser.add_argument("env", metavar="ENV", help=ENV_HELP)
    parser.add_argument("--config", metavar="FILE", help="A TOML file of settings. Flags win.")
    add_settings(parser)
    parser.epilog = "The defaults shown are PPO's. Other algorithms and presets change some."


def run(arguments: argparse.Namespace) -> None:
    from rollbook.training.train import train

    result = train(
        arguments.algorithm, arguments.env, config=arguments.config, **given_settings(arguments)
    )
    report(result, arguments.json)


def report(result: "Result", as_json: bool) -> None:
    from rollbook.sinks.tensorboard import tensorboard_command

    recent = result.episodes.last(100).summary()
    evaluation = None if result.evaluation is None else result.evaluation.summary()
    evaluations = {name: each.summary() for name, each in result.evaluations.items()}
    events = result.run.folder.tensorboard
    command = tensorboard_command(events) if events.exists() else None
    if as_json:
        print_json(
            {
                "run": result.path,
                "steps": result.steps,
                "resumed_at": result.resumed_at,
                "episodes": len(result.episodes),
                "last_100": recent.to_dict(),
                "evaluation": evaluation and evaluation.to_dict(),
                "evaluations": {name: each.to_dict() for name, each in evaluations.items()},
                "notes": result.run.state.notes,
                "tensorboard": command,
            }
        )
        return
    done = result.resumed_at == result.steps
    resumed = (
        "it was done already; a larger --steps extends it"
        if done
        else f"at step {result.resumed_at or 0:,}"
    )
    scores = {f"evaluation in {name}": each for name, each in evaluations.items()}
    print()
    print_rows(
        {
            "resumed": result.resumed_at is not None and resumed,
            "trained": f"{result.steps:,} steps, {len(result.episodes):,} episodes, "
            f"in {result.run.state.time:.1f} s",
            "last episodes": recent,
            **(scores if "eval_envs" in result.run.config else {"evaluation": evaluation}),
            "run": result.path,
            "curves": command,
        }
    )
    print_notes(result.run.state.notes)
