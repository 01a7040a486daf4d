"""`rollbook.diagnose`: choosing how to examine an env, and examining it."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

from rollbook.doctor.examining import examine
from rollbook.doctor.findings import Finding, findings
from rollbook.doctor.patient import Patient, wrapper_types
from rollbook.doctor.single import SinglePatient, TeamPatient
from rollbook.doctor.vector import BatchPatient, VectorPatient
from rollbook.envs import layers
from rollbook.envs.gym_single import limited, make_registered
from rollbook.envs.kinds import compiled_adapter, vector_convention
from rollbook.envs.layers import comes_from
from rollbook.envs.making import built, family_envs, is_name, open_envs
from rollbook.envs.old_gym import OldGym
from rollbook.envs.protocol import CompiledEnvs, Envs, HostEnvs
from rollbook.envs.recipe import Recipe
from rollbook.rollouts.arguments import check_counts, recipe_for

NUM_ENVS = 2
AS_WRAPPED = "the doctor plays this env as it is wrapped"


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
        for patient in _patients(recipe, stack):
            with closing(patient):
                results.append(notes := examine(patient, steps))
            found = {each.check: each for each in findings(patient, notes)} | found
    return Report(list(found.values()), results[0].steps, len(results[0].endings))


def _patients(recipe: Recipe, stack: ExitStack) -> Iterator[Patient]:
    """The env, and then for a sync vector env one of its parts."""
    if is_name(recipe.env):
        if envs := family_envs(recipe, NUM_ENVS):
            yield _as_rollbook_plays_it(stack.enter_context(closing(envs)), recipe)
            return
        env = stack.enter_context(closing(make_registered(recipe)))
    else:
        env, make = built(recipe)
        if adapter := compiled_adapter(env):
            yield _compiled_patient(env, adapter, recipe)
            return
        if make and hasattr(env, "close"):
            stack.callback(env.close)
    # Training reads the score below the wrappers that it applies itself.
    tapped = bool(recipe.wrappers) and (is_name(recipe.env) or not wrapper_types(env))
    env = recipe.wrap(env)
    if comes_from(env, "pettingzoo"):
        recipe.refuse(AS_WRAPPED, "max_episode_steps", "action_repeat")
        yield TeamPatient(env)
    elif convention := vector_convention(env):
        recipe.add_no_limit(convention.time_limit(), AS_WRAPPED)
        recipe.refuse(AS_WRAPPED, "action_repeat")
        yield VectorPatient(convention)
        yield from map(SinglePatient, getattr(getattr(env, "unwrapped", None), "envs", [])[:1])
    else:
        recipe.repeat(layers.action_repeat(env))  # Only checked: Rollbook's own adds no fault.
        patient = SinglePatient(limited(OldGym(env), recipe) if recipe.max_episode_steps else env)
        patient.has_raw_score |= tapped
        yield patient


def _compiled_patient(env: Any, adapter: str, recipe: Recipe) -> Patient:
    if adapter.endswith("brax") and (layers.wrapper_names(env) or recipe.wrappers):
        from rollbook.doctor.brax import BraxPatient

        recipe.refuse(AS_WRAPPED, "max_episode_steps", "action_repeat")
        return BraxPatient(recipe.wrap(env))
    ready = replace(recipe, env=env, env_kwargs={})
    return _as_rollbook_plays_it(open_envs(ready, NUM_ENVS, NUM_ENVS), recipe)


def _as_rollbook_plays_it(envs: Envs, recipe: Recipe) -> Patient:
    if isinstance(envs, CompiledEnvs):
        from rollbook.rollouts.compiled import SteppedEnvs

        envs = SteppedEnvs(envs)
    assert isinstance(envs, HostEnvs)
    patient = BatchPatient(envs)
    patient.from_a_library = is_name(recipe.env)
    if envs.reward == "shaped":
        patient.known_shaping = "a wrapper"
    # What Rollbook's own Atari envs show the learner is by design, and never reaches the record.
    patient.as_designed = is_name(recipe.env) and not recipe.wrappers
    return patient
