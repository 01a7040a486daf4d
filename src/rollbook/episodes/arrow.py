"""Episode rows as Arrow."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from rollbook.episodes.agents import AGENTS

# A user's column takes the widest type that any of its values needs.
WIDENING = [pa.null(), pa.bool_(), pa.int64(), pa.float64(), pa.string()]
_AGENTS = pa.list_(
    pa.struct({"agent": pa.string(), "agent_return": pa.float64(), "length": pa.int64()})
)


def arrow_table(rows: Mapping[str, NDArray[Any]]) -> pa.Table:
    return pa.table(
        {
            name: _agents_array(values) if name == AGENTS else column_array(values)
            for name, values in rows.items()
        }
    )


def column_array(values: NDArray[Any]) -> pa.Array:
    """NaN and None are null."""
    plain: Any = values
    if values.dtype == object:
        kinds = set(map(type, values.tolist())) - {type(None)}
        if len(kinds) > 1:
            cast = str if str in kinds else float if float in kinds else int
            plain = [None if value is None else cast(value) for value in values.tolist()]
    array = pa.array(plain, from_pandas=True)
    return array if array.type in WIDENING else array.cast(pa.float64(), safe=False)


def _agents_array(values: NDArray[Any]) -> pa.Array:
    lists = [own and [(agent, *totals) for agent, totals in own.items()] for own in values]
    return pa.array([each or None for each in lists], _AGENTS)
