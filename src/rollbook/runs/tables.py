"""The tables' schemas, and the way between NumPy columns and Arrow."""

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook.episodes.arrow import WIDENING, column_array
from rollbook.episodes.table import Array, Rows, join_rows, take_rows

Tables = dict[str, pa.Table]

_INT, _FLOAT, _TEXT = pa.int64(), pa.float64(), pa.string()
_WHEN = {"iteration": _INT, "time": _FLOAT, "attempt": _INT}
_EPISODE = {
    "episode": _INT,
    "step": _INT,
    "env": _INT,
    "episode_return": _FLOAT,
    "length": _INT,
    "end": _TEXT,
    **_WHEN,
}
_EVALUATION = {
    "evaluation": _INT,
    "mode": _TEXT,
    "eval_name": _TEXT,
    "eval_env": _TEXT,
    "eval_policy": _TEXT,
    "eval_seed": _INT,
}
_TAGGED = {"step": _INT, "tag": _TEXT, "time": _FLOAT, "attempt": _INT}
_LOGGED = {
    "agents": {
        "episode": _INT,
        "step": _INT,
        "agent": _TEXT,
        "agent_return": _FLOAT,
        "length": _INT,
        "attempt": _INT,
        "evaluation": _INT,
    },
    "scalars": {"step": _INT, "tag": _TEXT, "value": _FLOAT, **_WHEN},
    "texts": {"step": _INT, "tag": _TEXT, "text": _TEXT, **_TAGGED},
    "media": {**_TAGGED, "kind": _TEXT, "data": pa.large_binary(), "metadata": _TEXT},
    "iterations": {"step": _INT, **_WHEN},
    "envs": {
        "step": _INT,
        **dict.fromkeys(("role", "name", "digest", "description"), _TEXT),
        **dict.fromkeys(("env", "num_envs", "attempt"), _INT),
    },
}
SCHEMAS = {
    name: pa.schema(fields)
    for name, fields in {
        "episodes": _EPISODE,
        "evaluations": {**_EPISODE, **_EVALUATION},
        "excluded": {**_EPISODE, "reason": _TEXT, **_EVALUATION},
        **_LOGGED,
        "superseded": {"table": _TEXT, **ChainMap(*reversed(_LOGGED.values()))},
    }.items()
}
EPISODE_TABLES = "episodes", "evaluations", "excluded"


def to_arrow(table: str, rows: Mapping[str, Any]) -> pa.Table:
    """Fixed columns first, null where `rows` lacks them, then the user's, where NaN is null."""
    schema, count = SCHEMAS[table], len(rows["step"])
    arrays = {
        field.name: pa.array(rows[field.name], field.type)
        if field.name in rows
        else pa.nulls(count, field.type)
        for field in schema
    }
    for name, values in rows.items():
        if name not in arrays:
            arrays[name] = column_array(values)
    return pa.table(arrays)


def text_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if field.type == _TEXT]


def widest_schema(table: str, schemas: Iterable[pa.Schema]) -> pa.Schema:
    types = {field.name: field.type for field in SCHEMAS[table]}
    for schema in dict.fromkeys(schemas):
        for field in schema:
            known = types.get(field.name, field.type)
            if known == field.type:
                types[field.name] = known
            else:
                types[field.name] = max(known, field.type, key=WIDENING.index)
    return pa.schema(types)


def joined(schema: pa.Schema, parts: Iterable[pa.Table]) -> pa.Table:
    """One table of this schema from parts whose columns may be fewer or narrower."""

    def conformed(part: pa.Table) -> pa.Table:
        if part.schema == schema:
            return part
        return pa.table(
            {
                field.name: part[field.name].cast(field.type, safe=False)
                if field.name in part.schema.names
                else pa.nulls(len(part), field.type)
                for field in schema
            }
        )

    return pa.concat_tables([pa.Table.from_batches([], schema), *map(conformed, parts)])


def stacked(table: str, parts: Sequence[pa.Table]) -> pa.Table:
    """`joined`, under the widest of the parts' schemas."""
    return joined(widest_schema(table, (part.schema for part in parts)), parts)


def with_columns(part: pa.Table, /, **columns: Any) -> pa.Table:
    return pa.table(dict(zip(part.column_names, part.columns, strict=True)) | columns)


def without_values(table: str, part: pa.Table, columns: Collection[str]) -> pa.Table:
    """With nulls in those of the user's columns."""
    names = set(columns) & set(part.column_names) - set(SCHEMAS[table].names)
    nulls = {name: pa.nulls(len(part), part[name].type) for name in names}
    return with_columns(part, **nulls) if nulls else part


def is_superseded(table: str, part: pa.Table) -> Array:
    """Rows that a resume has taken back."""
    if table != "excluded":
        return np.full(len(part), table == "superseded")
    return np.asarray(to_rows(part.select(["reason"]))["reason"] == "superseded")


def live_rows(table: str, part: pa.Table) -> pa.Table:
    taken_back = is_superseded(table, part)
    return part.filter(~taken_back) if taken_back.any() else part


def is_training(table: str, part: pa.Table) -> Array:
    """Rows whose `step` is the tick that an episode ended on. The others lie between ticks."""
    if table in ("excluded", "agents"):
        return np.asarray(part["evaluation"].is_null())
    return np.full(len(part), table == "episodes")


def excluded_rows(rows: Rows, training: bool) -> Rows:
    """The training or the evaluation episodes of `excluded`, in order of step."""
    rows = take_rows(rows, np.isnan(rows["evaluation"]) == training)
    if training:
        return join_rows([{name: rows[name] for name in rows if name not in _EVALUATION}])
    return join_rows([rows | {"evaluation": rows["evaluation"].astype(np.int64)}])


def to_rows(table: pa.Table) -> Rows:
    rows = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.type == _TEXT:
            column = column.dictionary_encode()
        if pa.types.is_dictionary(column.type):
            # One Python string per distinct value, not one per row.
            coded = column.combine_chunks()
            words = np.array([*coded.dictionary.to_pylist(), None], object)
            rows[name] = words.take(coded.indices.fill_null(len(words) - 1).to_numpy())
        else:
            rows[name] = column.to_numpy()
    return rows
