"""Episodes as frames, as text and as a plot."""

import numpy as np
import pytest
from made_runs import episodes_of, make_run
from matplotlib.figure import Figure
from toys import needs

import rollbook as rb
from rollbook.episodes.agents import AgentTotals

INFO = {"cause": ["<b>fell</b>", None, "\x1b[2J"], "won": [True, False, None]}


@pytest.fixture
def episodes():
    return rb.read(make_run("run", [1.5, 2, 3], info=INFO)).episodes


def test_arrow_and_pandas_hold_what_the_parquet_files_do(episodes):
    import pandas as pd

    assert episodes.to_arrow().equals(rb.read("run").table("episodes"))
    pd.testing.assert_frame_equal(episodes.to_pandas(), pd.read_parquet("run/episodes"))
    assert episodes.last(0).to_pandas().columns.tolist() == episodes.columns


@needs("polars")
def test_polars_holds_the_same(episodes):
    import polars as pl

    assert episodes.to_polars().equals(pl.read_parquet("run/episodes"))


def test_agents_convert_with_their_episodes():
    totals = np.array([AgentTotals(a=(3.0, 2)), None], object)
    table = episodes_of([3, 0]).with_columns(agents=lambda rows: totals)
    assert table.to_arrow()["agents"].to_pylist() == [
        [{"agent": "a", "agent_return": 3, "length": 2}],
        None,
    ]


def test_episodes_print_as_a_short_table_of_text(episodes):
    heading, header, *rows = repr(episodes).splitlines()
    assert "2.16667 ± 0.624 over 3 episodes" in heading
    assert header.split() == episodes.columns
    assert {len(row) for row in rows} == {len(header)}
    assert r"\x1b[2J" in rows[2]
    assert "<td>&lt;b&gt;fell&lt;/b&gt;</td>" in episodes._repr_html_()
    long = repr(episodes_of(range(1000))).splitlines()
    assert [line.split()[0] for line in long[6:9]] == ["4", "…", "995"]
    assert "no episodes" in repr(episodes.last(0))


def test_a_plot_has_exact_means_and_a_bounded_number_of_dots():
    ax = episodes_of(range(6000)).plot(ax=Figure().subplots(), label="mine")
    assert ax.lines[0].get_ydata()[[0, -1]].tolist() == [29.5, 5969.5]
    assert (len(ax.collections[0].get_offsets()), ax.get_ylabel()) == (5000, "return")
    assert not len(episodes_of([]).plot(ax=ax).lines[1].get_xdata())


def test_evaluations_are_plotted_one_point_each():
    data = rb.read(make_run("run", [0] * 4, evaluations={2: [1, 3], 4: [9]}))
    ax = data.evaluations.plot(ax=Figure().subplots())
    assert ax.lines[0].get_xydata().tolist() == [[2, 2], [4, 9]]
