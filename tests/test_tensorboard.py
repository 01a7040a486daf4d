"""Against a real server: TensorBoard's Python reader keeps points that its server drops."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from toys import eventually

import rollbook as rb
from rollbook.sinks.events import scalar_events


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Reads a route of the server, started by the command that Rollbook prints."""
    with rb.Run(tmp_path_factory.mktemp("a folder") / "run") as run:
        tracker = run.tracker(4, columns={"cost": "sum"}, reward="shaped")
        rewards, ends = np.tile([1.0, 2, 3, 4], (250, 1)), np.zeros((250, 4), bool)
        ends[-1] = True
        tracker.step_block(rewards, ends, ends, {"cost": -rewards})
        run.end_iteration()
        run.end_iteration()
        ends = np.ones((1249, 4), bool)
        tracker.step_block(np.ones(ends.shape), ends, ends)
        run.log({"losses/value": 0.25, "charts/episodic_return": -1})
        run.end_iteration()
    program, *arguments = shlex.split(run.tensorboard_command)
    command = [Path(sys.executable).with_name(program), *arguments]
    command += ["--host", "127.0.0.1", "--port", "0", "--load_fast", "true"]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    address = next(m[0] for line in server.stderr if (m := re.search(r"http://127\S+/", line)))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(route, **query):
        url = f"{address}data/plugin/scalars/{route}?{urllib.parse.urlencode(query)}"
        with opener.open(url) as response:
            return json.load(response)

    try:
        eventually(lambda: "losses/value" in get("tags").get(".", {}))
        yield get
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.communicate()


def points(served, tag):
    return [(step, value) for _, step, value in served("scalars", run=".", tag=tag)]


def test_episodes_that_end_together_are_all_served(served):
    returns = points(served, "charts/episodic_return")
    assert returns[:4] == [(996, 250), (997, 500), (998, 750), (999, 1000)]
    assert len(returns) == len(points(served, "charts/episodic_length")) == 5000


def test_an_iteration_with_no_episodes_logs_nothing(served):
    assert points(served, "iteration/shaped_return_mean") == [(1000, 625), (5996, 1)]
    assert points(served, "iteration/episodes") == [(1000, 4), (5996, 4996)]


def test_logs_and_columns_are_served_beside_the_episodes(served):
    assert points(served, "losses/value") == [(5996, 0.25)]
    assert points(served, "trainer/charts/episodic_return") == [(5996, -1)]
    assert points(served, "columns/cost")[:2] == [(996, -250), (997, -500)]


def test_a_shaped_reward_is_named_so(served):
    assert "shaped" in served("tags")["."]["charts/episodic_return"]["displayName"]


@pytest.mark.parametrize("tags", [("a",), ("é" * 100, "", "b/c")])
def test_events_made_in_bulk_are_protobufs_own_bytes(tags):
    steps = sorted({0, *(128**power - less for power in range(9) for less in (0, 1)), 2**63 - 1})
    rng = np.random.default_rng(0)
    values = rng.choice([0, -0.1, 1 / 3, 1e300, -np.inf, np.nan], (len(steps), len(tags)))
    times, expected = 1e9 + rng.random(len(steps)), []
    for step, time, row in zip(steps, times, values, strict=True):
        event = Event(step=step, wall_time=time)
        for tag, value in zip(tags, row, strict=True):
            event.summary.value.add(tag=tag, simple_value=value)
        expected.append(event.SerializeToString())
    assert scalar_events(tags, np.array(steps), times, values) == expected
