"""`rollbook.sweep`."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollbook.errors import InputError, require
from rollbook.runs.folder import RunFolder
from rollbook.settings import setting_name
from rollbook.sweeps.display import Display
from rollbook.sweeps.job import Outcome, run_job
from rollbook.sweeps.local import cores, run_locally
from rollbook.sweeps.plan import Job, plan
from rollbook.training.configure import read_config
from rollbook.training.stopping import exit_on_sigterm

NO_CLUSTER = {"ray_address": None}


def sweep(
    config: Any = None, *, jobs: int | None = None, index: int | None = None, **keywords: Any
) -> list[Outcome]:
    """Train every combination, each in a folder of its own. Run again, it does what is left.

    `config` (a TOML file or a mapping) and the keywords, which win, give `algorithms`, `envs`,
    `seeds`, `vary` (each setting's values), `out` and any fixed settings. `jobs` runs go at once.
    With `index`, only that run is trained, in this process.
    """
    out, planned = planned_runs(config, keywords)
    shared = planned[0].settings
    # With `workers`, the cluster is theirs, and each run's learner stays on this machine.
    theirs = any(job.settings.get("workers") for job in planned)
    cluster = None if theirs else shared.get("ray_address")
    if shared.get("ray_address"):
        planned = [
            job if job.settings.get("workers") else job._replace(settings=job.settings | NO_CLUSTER)
            for job in planned
        ]
    if index is not None:
        if not 0 <= index < len(planned):
            raise InputError(f"index={index}, but the runs are numbered 0 to {len(planned) - 1}")
        return [run_job(planned[index])]
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1, not {jobs}")
    if not cluster and not importlib.util.find_spec("jax"):
        require("jax", "train")  # Once, and not for every run.
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write a sweep to {out}: {error.strerror}") from None
    with Display(len(planned), show=shared.get("progress", True)) as display, exit_on_sigterm():
        if cluster:
            from rollbook.sweeps.on_ray import run_on_ray

            run_on_ray(planned, jobs or len(planned), display.tell, cluster, out)
        else:
            run_locally(planned, jobs or len(cores()), display.tell)
    if len(display.outcomes) < len(planned):
        raise KeyboardInterrupt
    return [display.outcomes[job.path.name] for job in planned]


def planned_runs(config: Any, keywords: Mapping[str, Any]) -> tuple[Path, list[Job]]:
    from_file = read_config(config)
    values = {**from_file, **keywords}
    tables = [each.get("vary", {}) for each in (from_file, keywords)]
    if not all(isinstance(table, Mapping) for table in tables):
        raise InputError("vary must be a table of settings and their values")
    vary = {setting_name(key): each for table in tables for key, each in table.items()}
    # A flag wins over the file, whether that fixes the setting or varies it.
    vary = {key: each for key, each in vary.items() if key not in keywords or key in tables[1]}
    for key in {"vary", *tables[1]} - (keywords.keys() - {"vary"}):
        values.pop(key, None)
    usual = Path("runs", Path(config).stem if isinstance(config, str | Path) else "sweep")
    out = RunFolder(values.pop("out", None) or usual).path
    axes = [values.pop(name, None) for name in ("algorithms", "envs", "seeds")]
    return out, plan(out, axes[0], axes[1], axes[2], vary, values)
