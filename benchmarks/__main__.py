"""Times every row, or those named, and prints Markdown tables.

Each measurement is a fresh process. Contenders alternate, and the median of the rounds is quoted.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys

from examples import loopback

MARK = "measured: "
GROUPS = (
    "training",
    "workers",
    "counting",
    "writing",
    "analysis",
    "adapters",
    "trainers",
)


def all_rows():
    return [row for name in GROUPS for row in importlib.import_module(f"benchmarks.{name}").ROWS]


def measure(row, contender):
    command = [
        f".venvs/{row.environment}/bin/python",
        "-m",
        "benchmarks",
        row.name,
        "--contender",
        contender,
    ]
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Start-up is that of a first run.
    # These make NumPy fall back to older kernels, for every contender alike.
    env = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
    if row.starts_ray:
        done = loopback.run(command, capture_output=True, text=True)
    else:
        done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    if done.returncode:
        sys.exit(f"{row.name} ({contender}) failed:\n{done.stderr}")
    return json.loads(done.stdout.rpartition(MARK)[2].splitlines()[0])


def report(row, rounds):
    results = {name: [] for name in row.contenders}
    for _ in range(rounds):
        for name in row.contenders:
            results[name].append(measure(row, name))
    medians = {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for name, runs in results.items()
    }

    def cell(name):
        figures = dict(medians[name])
        rate = figures.pop("rate")
        text = f"{rate:,.{0 if rate >= 100 else 2}f} {row.unit}"
        if row.unit == "µs":
            text = f"{1e6 / rate:,.2f} µs"
        extras = ", ".join(f"{key} {value:.2f}" for key, value in figures.items())
        return f"{text} ({extras})" if extras else text

    ours, *peers = row.contenders
    if not peers:
        print(f"| {row.name} | {cell(ours)} | | | |", flush=True)
        return
    ratio = medians[ours]["rate"] / max(medians[name]["rate"] for name in peers)
    others = "; ".join(f"{name} {cell(name)}" for name in peers)
    verdict = "" if row.target is None else f"{row.target}×" + " (missed)" * (ratio < row.target)
    print(f"| {row.name} | {cell(ours)} | {others} | {ratio:.2f}× | {verdict} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="rows whose names start with these")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        (row,) = (row for row in all_rows() if row.name == arguments.names[0])
        print(MARK + json.dumps(row.contenders[arguments.contender]()))
        return
    rows = [row for row in all_rows() if row.name.startswith(tuple(arguments.names or [""]))]
    if not rows:
        sys.exit(f"no such row; choose from {', '.join(row.name for row in all_rows())}")
    print("| Row | Rollbook | Peers | Ratio | Target |\n|---|---|---|---|---|")
    for row in rows:
        report(row, arguments.rounds)


main()
