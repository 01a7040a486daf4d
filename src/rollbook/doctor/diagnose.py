"""`rollbook.diagnose`: choosing how to examine an env, and examining it."""

from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import gymnasium

from rollbook.doctor.findings import Finding, findings
from rollbook.doctor.patient import Patient, examine
from rollbook.doctor.single import Single, TeamPatient
from rollbook.doctor.vector import Protocolled, Vector
from rollbook.envs import layers
from rollbook.envs.gym_single import make_registered
from rollbook.envs.kinds import compiled_adapter, vector_convention
from rollbook.envs.layers import comes_from
from rollbook.envs.making import built, family_envs, is_name, open_envs
from rollbook.envs.protocol import CompiledEnvs, Envs, HostEnvs
from rollbook.envs.recipe import Recipe
from rollbook.rollouts.arguments import check_counts, recipe_for

NUM_ENVS = 2


class Report(NamedTuple):
    findings: list[Finding]
    steps: int
    episodes: int

    @property
    def healthy(self) -> bool:
        return not any(finding.fault for finding in self.findings)


def diagnose(env: Any, *, steps: int | None = None, **env_options: Any) -> Report:
    """Play the env with random actions, exactly as it is wrapped, and report what is wrong."""
    check_counts(0, steps=steps)
    recipe = recipe_for(env, None, env_options)
    found: dict[str, Finding] = {}
    with ExitStack() as stack:
        results = []
        for make in _patients(recipe, stack):
            with closing(make()) as patient:
                results.append(notes := examine(patient, steps))
            found = {each.check: each for each in findings(patient, notes)} | found
    return Report(list(found.values()), results[0].steps, len(results[0].endings))


def _patients(recipe: Recipe, stack: ExitStack) -> list[Any]:
    """Functions that each make a patient: the env, and for a sync vector env one of its parts."""
    if is_name(recipe.env):
        if envs := family_envs(recipe, NUM_ENVS):
            return [lambda: _as_rollbook_plays_it(stack.enter_context(closing(envs)), recipe)]
        env = stack.enter_context(closing(make_registered(recipe)))
    else:
        env, make = built(recipe)
        if make and hasattr(env, "close") and not compiled_adapter(env):
            stack.callback(env.close)
    if adapter := compiled_adapter(env):
        if adapter.endswith("brax") and (layers.wrapper_names(env) or recipe.wrappers):
            from rollbook.doctor.brax import WrappedBrax

            return [lambda: WrappedBrax(recipe.wrap(env))]
        return [lambda: _as_rollbook_plays_it(open_envs(recipe, NUM_ENVS, NUM_ENVS), recipe)]
    env = recipe.wrap(env)
    if comes_from(env, "pettingzoo"):
        return [lambda: TeamPatient(env)]
    if not (convention := vector_convention(env)):
        if recipe.limit(layers.time_limit(env)) and not layers.time_limit(env):
            env = gymnasium.wrappers.TimeLimit(env, recipe.max_episode_steps or 0)
        return [lambda: Single(env)]
    parts = getattr(getattr(env, "unwrapped", None), "envs", [])[:1]
    return [lambda: Vector(convention), *(lambda part=part: Single(part) for part in parts)]


def _as_rollbook_plays_it(envs: Envs, recipe: Recipe) -> Patient:
    if isinstance(envs, CompiledEnvs):
        from rollbook.rollouts.compiled import SteppedEnvs

        envs = SteppedEnvs(envs)
    assert isinstance(envs, HostEnvs)
    patient = Protocolled(envs)
    patient.from_a_library = is_name(recipe.env)
    if envs.reward == "shaped":
        patient.known_shaping = "a wrapper"
    # What Rollbook's own Atari envs show the learner is by design, and never reaches the record.
    patient.as_designed = is_name(recipe.env) and not recipe.wrappers
    return patient
