"""Generated setups give the true rows under a true label, or a refusal that names the cause."""

import pytest
import truth
from toys import needs, needs_modes

from rollbook.envs import scoring, track, vector_wrappers, wrappers
from rollbook.envs.adapters import gymnasium as adapter
from rollbook.episodes import loop_limit

SETUPS, TOGETHER = 400, 50


@pytest.mark.parametrize("first", range(0, SETUPS, TOGETHER))
def test_generated_setups(first):
    verdicts = []
    for seed in range(first, first + TOGETHER):
        try:
            verdicts.append(truth.outcome(seed)[1])
        except Exception as error:
            raise AssertionError(f"setup {truth.Setup.draw(seed)}") from error
    assert verdicts.count("true") >= 0.85 * TOGETHER


def every_wrappers_ending_a_lost_life(patch):
    def note_reset(probe, note=scoring.ScoreProbe._note_reset):
        in_doubt = probe.goes_on
        note(probe)
        probe.goes_on, probe.late_score = in_doubt, None

    patch.setattr(scoring.ScoreProbe, "_note_reset", note_reset)


def recorders_by_name(patch):
    def is_recorder(layer):
        return type(layer).__name__ in ("Monitor", "RecordEpisodeStatistics")

    for module in (wrappers, scoring):
        patch.setattr(module, "is_recorder", is_recorder)


def shaping_by_name(patch):
    patch.setattr(scoring, "is_neutral", lambda layer: "Reward" not in type(layer).__name__)


def vector_wrappers_taken_for_harmless(patch):
    patch.setattr(vector_wrappers, "differ", lambda *_: False)


def next_step_by_default(patch):
    declared = adapter.declared_autoreset
    patch.setattr(adapter, "declared_autoreset", lambda core: declared(core) or "next_step")
    patch.setattr(adapter.GymVector, "_check_mode", lambda *_: None)


def no_limit_of_the_loops_own(patch):
    patch.setattr(loop_limit.LoopLimit, "confirm", lambda *_: False)


def resets_infos_ignored(patch):
    read = track.read_single
    patch.setattr(track, "read_single", lambda columns, view, _: read(columns, view, None))


FAULTS = [
    *(every_wrappers_ending_a_lost_life, recorders_by_name, shaping_by_name),
    vector_wrappers_taken_for_harmless,
    *(next_step_by_default, no_limit_of_the_loops_own, resets_infos_ignored),
]


@needs_modes
@needs("stable_baselines3")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_is_put_back_is_found(fault, monkeypatch):
    def play_until_one_fails():
        for seed in range(SETUPS):
            if truth.Setup.draw(seed).batch not in ("async", "subproc"):
                truth.outcome(seed)

    fault(monkeypatch)
    with pytest.raises(AssertionError, match=r"not the episodes|labelled"):
        play_until_one_fails()
