"""From what was seen to what is wrong, and how to mend it."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rollbook.doctor.examining import Notes
from rollbook.doctor.patient import Patient

_ONCE_ONLY = {
    *("TimeLimit", "EpisodeWrapper", "Autoreset", "AutoResetWrapper", "BraxAutoResetWrapper"),
    *("VmapWrapper", "RecordEpisodeStatistics", "Monitor", "VecMonitor", "VecNormalize"),
    *("NormalizeObservation", "NormalizeReward", "ClipReward", "ClipRewardEnv", "FrameStack"),
    *("FrameStackObservation", "VecFrameStack", "MaxAndSkipObservation", "MaxAndSkipEnv"),
    *("AtariPreprocessing", "EpisodicLifeEnv", "RepeatAction"),
}


class Finding(NamedTuple):
    check: str
    problem: str
    fix: str
    fault: bool = True  # Otherwise only worth knowing.


def findings(patient: Patient, notes: Notes) -> Iterator[Finding]:
    for check in (_limit, _doubled, _autoreset, _rewards, _lives, _buffer, _starts, _finite):
        yield from check(patient, notes)


def _limit(patient: Patient, notes: Notes) -> Iterator[Finding]:
    declared, lengths = patient.declared_limit, {ending.length for ending in notes.endings}
    timeouts = Counter(ending.length for ending in notes.endings if ending.truncated)
    # A limit shows as a length at which episodes are truncated, and which none outlasts.
    real = notes.longest if timeouts[notes.longest] > 1 else min(patient.limits, default=declared)
    # Under a frame skip, the limit counts the inner steps. A reset may take a few of them.
    if declared and real and notes.repeats > 1 and abs(real - declared / notes.repeats) <= 10:
        real = min(patient.limits, default=declared)
    if declared and notes.longest > declared:
        yield Finding(
            "time_limit",
            f"the declared limit is {declared:,} steps, but an episode ran for {notes.longest:,}",
            "wrap the env in TimeLimit, or build it with gymnasium.make",
        )
    elif declared and real != declared:
        yield Finding(
            "time_limit",
            f"the declared limit is {declared:,} steps, but the real one is {real:,}",
            "keep one limit, and remove the other from the env or from its wrappers",
        )
    elif not timeouts and len(notes.endings) > 1 and lengths == {declared or notes.longest}:
        if declared or (notes.longest >= 20 and not patient.from_a_library):
            yield Finding(
                "time_limit",
                f"every episode lasts {notes.longest:,} steps, and is reported as terminated",
                "if that is a time limit, report it as truncated, so that learners bootstrap",
                fault=bool(declared),
            )
    elif not notes.endings and not declared and not patient.from_a_library:
        yield Finding(
            "time_limit",
            f"no episode ended in {notes.steps:,} steps, and no limit is declared",
            "give the env a limit with max_episode_steps",
            fault=False,
        )


def _doubled(patient: Patient, notes: Notes) -> Iterator[Finding]:
    once_only = filter(_ONCE_ONLY.__contains__, patient.wrappers)
    kinds = Counter(name.removeprefix("Brax") for name in once_only)
    if doubled := [name for name, count in kinds.items() if count > 1]:
        yield Finding(
            "doubled_wrapper",
            f"the env is wrapped more than once in {', '.join(doubled)}",
            "remove the extra one: gymnasium.make and brax.envs.create already wrap what they make",
        )


def _autoreset(patient: Patient, notes: Notes) -> Iterator[Finding]:
    if patient.declared_mode != patient.real_mode and patient.real_mode:
        real = str(patient.real_mode).upper()
        yield Finding(
            "autoreset",
            f"the declared autoreset mode is {patient.declared_mode}, "
            f"but the real one is {patient.real_mode}",
            f"give the env its own dict: env.metadata = {{'autoreset_mode': AutoresetMode.{real}}}",
        )


def _unless_recorded(patient: Patient, check: str, problem: str, fix: str) -> Finding:
    if patient.has_raw_score:
        return Finding(check, problem, "none needed: Rollbook finds the raw score", fault=False)
    return Finding(check, problem, fix)


def _rewards(patient: Patient, notes: Notes) -> Iterator[Finding]:
    if patient.as_designed:
        return
    if notes.changed_reward:
        problem = "rewards are clipped or scaled: {:.6g} is handed over as {:.6g}"
        problem = problem.format(*notes.changed_reward)
    elif patient.known_shaping:
        problem = f"rewards are clipped or scaled by {patient.known_shaping}"
    else:
        return
    fix = "put RecordEpisodeStatistics inside that wrapper, or turn the option off"
    yield _unless_recorded(patient, "shaped_reward", problem, fix)


def _lives(patient: Patient, notes: Notes) -> Iterator[Finding]:
    if (notes.lives_lost or patient.splits_lives) and not patient.as_designed:
        fix = "put RecordEpisodeStatistics inside the lives wrapper, or turn episodic life off"
        yield _unless_recorded(patient, "lives", "a lost life is reported as an episode's end", fix)


def _buffer(patient: Patient, notes: Notes) -> Iterator[Finding]:
    if notes.reuses_buffer:
        yield Finding(
            "reused_buffer",
            "an observation changed after it was returned, so stored ones are overwritten",
            "return a copy from reset and step (for a vector env, use copy=True)",
        )


def _starts(patient: Patient, notes: Notes) -> Iterator[Finding]:
    if not notes.repeats_under_one_seed:
        yield Finding(
            "seed",
            "the same seed and the same actions gave different observations",
            "call super().reset(seed=seed), and draw all randomness from self.np_random",
        )
    later = [starts[1:] for starts in notes.starts.values() if len(starts) > 2]
    # With few possible starts, a short run of equal ones is chance.
    enough = sum(map(len, later)) >= (20 if notes.plain_start else 1)
    replayed = enough and not notes.non_finite and all(len(set(starts)) == 1 for starts in later)
    if replayed and notes.varies_with_the_seed and patient.seedable:
        yield Finding(
            "replayed_reset",
            "episodes keep starting from the same state, although seeds give different ones",
            "draw a new state at every reset. Brax's autoreset never does; Rollbook replaces it",
        )
    elif not notes.varies_with_the_seed and not notes.plain_start:
        yield Finding(
            "replayed_reset" if replayed else "seed",
            "every episode starts from the same state, whatever the seed"
            if replayed
            else "different seeds gave the same first observation",
            "pass reset's seed to super().reset, and do not reseed with a constant",
        )
    elif replayed and not patient.from_a_library:
        yield Finding(
            "replayed_reset",
            "every episode starts from the same observation",
            "none, if that is by design; a deterministic policy may then play only one episode",
            fault=False,
        )


def _finite(patient: Patient, notes: Notes) -> Iterator[Finding]:
    if notes.non_finite:
        yield Finding(
            "non_finite",
            f"the env gave the {notes.non_finite}",
            "guard the division or overflow, or end the episode before the state diverges",
        )
