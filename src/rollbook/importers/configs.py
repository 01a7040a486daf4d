"""A run's config, from what its trainer left beside the numbers."""

import json
import re
from pathlib import Path
from typing import Any

from rollbook.errors import InputError
from rollbook.importers.events import EventFile

_ROW = re.compile(r"^\|([^|\n]+)\|(.*)\|$", re.MULTILINE)
_WORDS = {"True": True, "False": False, "None": None}
# SB3 names a folder PPO_1, skrl 25-01-31_12-00-00-000000_PPO, and Tune PPO_CartPole-v1_1a2b3_00000.
_FOLDER_NAMES = {
    "sb3": r"^(A2C|ARS|CrossQ|DDPG|DQN|(?:Maskable|Recurrent)?PPO|QRDQN|SAC|TD3|TQC|TRPO)_\d+$",
    "skrl": r"^\d\d-\d\d-\d\d_\d\d-\d\d-\d\d-\d+_(\w+)$",
    "rllib": r"^(APPO|BC|CQL|DQN|DreamerV3|IMPALA|IQL|MARWIL|PPO|SAC)_",
}


def logged_config(files: list[EventFile], trainer: str) -> dict[str, Any]:
    folder, config = files[0].path.parent, {}
    if trainer in _FOLDER_NAMES and (named := re.match(_FOLDER_NAMES[trainer], folder.name)):
        config["algorithm"] = named[1].lower()
    for file in files:
        config |= hyperparameters(file)
    if trainer == "rllib":
        config |= _tune_parameters(folder / "params.json")
    for theirs, ours in [("exp_name", "algorithm"), ("env_id", "env")]:
        if theirs in config and ours not in config:
            config[ours] = config.pop(theirs)
    return config


def hyperparameters(file: EventFile) -> dict[str, Any]:
    """Those of TensorBoard's own plugin, and CleanRL's Markdown table."""
    tables = [text.text for text in file.texts if text.tag == "hyperparameters"]
    rows = [row for table in tables for row in _ROW.findall(table)[2:]]
    plugin = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in file.hparams.items()  # It keeps every number as a float.
    }
    return plugin | {name.strip(): _value(text.strip()) for name, text in rows}


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _WORDS.get(text, text)


def _tune_parameters(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    # Objects are written with their addresses, which would make every trial's config differ.
    try:
        return dict(json.loads(re.sub(rb" at 0x[0-9a-fA-F]+", b"", path.read_bytes())))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object ({error}); mend or move it") from None
