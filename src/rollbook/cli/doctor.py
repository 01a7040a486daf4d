"""Play an env as it is wrapped, and report what is wrong with it."""

import argparse
import sys
from contextlib import redirect_stdout

from rollbook.cli.flags import ENV_HELP, add_settings, given_settings
from rollbook.cli.output import print_json
from rollbook.settings import ENV_SETTINGS
from rollbook.text import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help=ENV_HELP)
    about = "Steps to play. By default twice the time limit, from 1,200 to 10,000, within 30 s."
    parser.add_argument("--steps", dest="budget", type=int, metavar="N", help=about)
    add_settings(parser, ENV_SETTINGS)


def run(arguments: argparse.Namespace) -> int:
    from rollbook.doctor.diagnose import diagnose
    from rollbook.training.configure import checked_settings

    options = checked_settings(None, given_settings(arguments))
    with redirect_stdout(sys.stderr):
        report = diagnose(arguments.env, steps=arguments.budget, **options)
    if arguments.json:
        found = [finding._asdict() for finding in report.findings]
        print_json({**report._asdict(), "healthy": report.healthy, "findings": found})
    else:
        for finding in report.findings:
            print(f"{'FAULT' if finding.fault else 'note '}  {printable(finding.problem)}")
            print(f"  fix: {finding.fix}")
        faults = sum(finding.fault for finding in report.findings)
        verdict = counted(faults, "fault") if faults else "no faults"
        played = f"{counted(report.steps, 'step')} and {counted(report.episodes, 'episode')}"
        print(f"{printable(arguments.env)}: {verdict} in {played}")
    return 0 if report.healthy else 1
