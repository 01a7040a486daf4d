"""Spinning Up's `progress.txt`, a table of means for each epoch, with its `config.json`."""

from rollbook.importers.axis import settle_axis
from rollbook.importers.log import SPINNING_UP, Log, Options, read_json_config, with_our_names
from rollbook.importers.table_files import Table
from rollbook.importers.tables import read_table

# It saves a function's local variables, so these come too. They hold paths, and say nothing.
_NOT_SETTINGS = {"logger", "logger_kwargs", "env_fn", "self"}


def is_spinning_up(header: list[str]) -> bool:
    return "TotalEnvInteracts" in header or SPINNING_UP.means[0] in header


def read_spinning_up(table: Table, options: Options) -> Log:
    log = read_table(table, options)
    log.format = SPINNING_UP.name
    saved = read_json_config(table.path.with_name("config.json"))
    log.config |= with_our_names({k: v for k, v in saved.items() if k not in _NOT_SETTINGS})
    settle_axis(log, options)
    return log
