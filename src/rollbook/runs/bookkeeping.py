"""Which of another trainer's settings only say where a run goes, or which repeat it is."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

Config = Mapping[str, object]
ENV_ARGUMENT = re.compile(r"(^|\.)env_(kwargs|config|args)\.")
_OUTPUTS = r"(out|output|log|logs|logging|save|run|exp|work|checkpoint|ckpt|video|results?|tb)"
_TASK_PARTS = r"(maze|map|level|layout|world|terrain|task|problem|instance)"
_TEXT, _NUMBER, _FLAG = (str,), (int, float), (bool,)
# In other trainers' configs, a key is bookkeeping only if its value is of the kind that fits. So
# `log_dir="logs"` is, and `log_std=-1` and `progress=0.5` are not. Each matches a key's last part.
_BOOKKEEPING = [
    (re.compile(pattern, re.IGNORECASE), kinds)
    for pattern, kinds in (
        (rf"(?!(.*_)?{_TASK_PARTS}_seed)(.*_)?seed|random_state", (int, str, list)),
        (r"seeds", (list,)),
        (rf"{_OUTPUTS}_?(dir|directory|path|folder|file|root)", _TEXT),
        (r"(run|job|trial|slurm_job)_(name|id)|hostname|hf_entity|ray_address", (str, int)),
        (r"timestamp|start_time", (str, int, float)),
        (r"(log|print|save|checkpoint|video|eval)_(every|interval|freq|frequency)", _NUMBER),
        (r"(n_|num_)?eval_episodes|local_rank|pid|device|(gpu|device)_(id|index)", (int,)),
        (r"verbose|quiet|progress_bar|capture_video|save_video|(save|upload)_model", (bool, int)),
        (r"progress|resume|(use_|no_)?cuda", _FLAG),
    )
]
_TRACKERS = re.compile(r"(^|[._])(wandb|mlflow|tensorboard)($|[._])", re.IGNORECASE)
_DEVICE = re.compile(r"auto|(cpu|cuda|gpu|mps|tpu)(:\d+)?")
_PLACE = re.compile(rf"{_OUTPUTS}|path|dir|folder|name|id|tag")
_LABEL = re.compile(r"(.*\.)?((exp|experiment)(_?name)?|name|tag|script)")


def is_bookkeeping(key: str, config: Config, path: str | None) -> bool:
    value, last = config[key], key.rpartition(".")[2]
    if key in ("env", "algorithm") or ENV_ARGUMENT.search(key):
        return False
    if value is None and _PLACE.fullmatch(key):
        return True
    if key.startswith("imported.") or _TRACKERS.search(key):
        return True
    for pattern, kinds in _BOOKKEEPING:
        if pattern.fullmatch(last) and (value is None or type(value) in kinds):
            return True
    if last == "track":  # CleanRL's switch for W&B.
        return isinstance(value, bool) and any(map(_TRACKERS.search, config))
    if key == "rank":
        return "world_size" in config or "local_rank" in config
    if not isinstance(value, str):
        return False
    if last.endswith("device"):
        return bool(_DEVICE.fullmatch(value))
    return (key, value) == ("resume", "auto") or _is_own_place(last, value, path)


def _is_own_place(key: str, value: str, path: str | None) -> bool:
    """Whether the setting is the run's own path, or a folder around it or a file in it."""
    value, named_so = value.replace("\\", "/"), bool(_PLACE.fullmatch(key))
    if path is None:  # An older run does not know its path.
        return key in ("out", "output") and "/" in value
    given, own = PurePosixPath(value), PurePosixPath(path.replace("\\", "/"))
    if "/" in value:
        return bool(given.name) and (own.is_relative_to(given) or given.is_relative_to(own))
    # One word may be a choice that the run was named after, as in Run("runs/tanh").
    return named_so and (given == own or (key in ("name", "id", "tag") and value == own.name))


def without_seed(config: Config) -> dict[str, object]:
    """With `exp_name="ppo"` for "ppo_seed3" in a run of seed 3. CleanRL takes it from the file."""
    if type(seed := config.get("seed")) is not int:
        return dict(config)
    mark = re.compile(rf"[\W_]*(?<![a-z])seed[\W_]?0*{seed}(?!\d)", re.IGNORECASE)
    return {
        key: mark.sub("", value) if isinstance(value, str) and _LABEL.fullmatch(key) else value
        for key, value in config.items()
    }
