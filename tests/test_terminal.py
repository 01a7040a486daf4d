import io

import numpy as np

import rollbook as rb
from rollbook.sinks.chart import ReturnChart
from rollbook.sinks.terminal import TerminalSink


class Screen(io.StringIO):
    def isatty(self):
        return True


def shown(file, title="demo"):
    with rb.Run("run", sinks=[TerminalSink(title, 8, file)]) as run:
        tracker = run.tracker(2)
        for rewards in ([1, 1], [10, 30]):
            tracker.step(rewards, [1, 1], [0, 0])
            run.end_iteration()
    return file.getvalue()


def test_piped_progress_is_plain_lines():
    text = shown(io.StringIO())
    assert "\x1b" not in text
    assert text.splitlines()[-1].startswith("step 4/8")
    assert text.endswith("left  iteration 1: 20 ± 10 over 2 episodes\n")


def test_a_terminal_gets_a_live_display_in_which_names_stay_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    text = shown(Screen(), "[red]x\x1b[2J")
    for part in ("[red]x\\x1b[2J", "steps/s", "left", "20 ± 10 over 2 episodes", "█"):
        assert part in text


def test_the_curve_keeps_exact_means_as_it_widens():
    tracker, curve = rb.Tracker(1), ReturnChart(1, width=2)
    for reward in np.arange(8.0):
        tracker.step(reward, True, False)
        curve.add(tracker.drain())
    assert curve.lines(height=2) == ["5.5 │ █", "1.5 │▁█"]


def test_a_run_past_its_budget_has_no_time_left():
    file = io.StringIO()
    with rb.Run("run", sinks=[TerminalSink("demo", 1, file)]) as run:
        run._clock.set(0, 60.0)
        run.tracker(4).step([1] * 4, [1] * 4, [0] * 4)
    assert "  0:00:00 left" in file.getvalue()
