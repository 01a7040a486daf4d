"""Seeing pure JAX envs, whose states are drawn on the host."""

from typing import Any

import jax
import numpy as np

from rollbook.envs.adapters.brax import BraxDynamics
from rollbook.envs.functional import FunctionalEnvs
from rollbook.filming.cameras import Camera, namesake_fps
from rollbook.rollouts.compiled import SteppedEnvs


class InspectedEnvs(SteppedEnvs):
    """Stepped from Python, so that each state can be looked at."""

    def __init__(self, envs: Any):
        super().__init__(envs)
        self._functional: FunctionalEnvs = envs

    def state_of(self, env: int, part: Any = lambda state: state) -> Any:
        return jax.tree.map(lambda leaf: np.asarray(leaf)[env], part(self._state[0].state))

    def camera(self) -> Camera | None:
        dynamics, repeat = self._functional.dynamics, self._functional.repeat
        if isinstance(dynamics, BraxDynamics):
            env = dynamics.env
            if not (model := getattr(getattr(env, "sys", env), "mj_model", None)):
                return None
            from rollbook.filming.mujoco_scene import MujocoScene

            return MujocoScene(self.state_of, model, 1 / (float(env.dt) * repeat))
        gymnax: Any = dynamics
        if fps := namesake_fps(f"gymnax/{gymnax.env.name}"):
            return GymnaxScene(self, gymnax.env.name, gymnax.params, fps / repeat)
        return None


class GymnaxScene(Camera):
    """gymnax 1.x draws classic control with Gymnasium."""

    sees_last_state = False

    def __init__(self, envs: InspectedEnvs, name: str, params: Any, fps: float):
        self._envs, self._name, self._params, self.fps = envs, name, params, fps

    def frame(self, env: int, obs: Any) -> Any:
        try:
            from gymnax.visualize.vis_gym import SUPPORTED_GYM_ENVS, render_gym_frame
        except ImportError:
            return None
        if self._name not in SUPPORTED_GYM_ENVS:
            return None
        return render_gym_frame(self._name, self._envs.state_of(env), self._params)
