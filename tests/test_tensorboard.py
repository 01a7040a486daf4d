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
from toys import eventually

import rollbook as rb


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
