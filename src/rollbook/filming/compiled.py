"""Seeing pure JAX envs, whose states are drawn on the host."""

import importlib
import os
from typing import Any

import jax
import numpy as np

from rollbook.envs.functional import FunctionalEnvs
from rollbook.filming.cameras import Camera, namesake_fps
from rollbook.rollouts.compiled import SteppedEnvs

HEIGHT, WIDTH = 480, 640  # MuJoCo's default buffer.


class InspectedEnvs(SteppedEnvs):
    """Stepped from Python, so that each state can be looked at."""

    def __init__(self, envs: Any):
        super().__init__(envs)
        self._functional: FunctionalEnvs = envs

    def state_of(self, env: int, part: Any = lambda state: state) -> Any:
        return jax.tree.map(lambda leaf: np.asarray(leaf)[env], part(self._state[0].state))

    def camera(self) -> Camera | None:
        dynamics: Any = self._functional.dynamics
        env, repeat = dynamics._env, self._functional.repeat
        if model := getattr(getattr(env, "sys", env), "mj_model", None):
            return MujocoScene(self, model, 1 / (float(env.dt) * repeat))
        if hasattr(dynamics, "_params") and (fps := namesake_fps(f"gymnax/{env.name}")):
            return GymnaxScene(self, env.name, dynamics._params, fps / repeat)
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


class MujocoScene(Camera):
    """Brax and Playground. Their own `render` builds a renderer at every call.

    `mujoco.Renderer` would keep to the kind of OpenGL that was chosen when MuJoCo was imported.
    """

    sees_last_state = False

    def __init__(self, envs: InspectedEnvs, model: Any, fps: float):
        import mujoco

        self._envs, self._model, self.fps = envs, model, fps
        kind = os.environ.get("MUJOCO_GL")
        library = importlib.import_module(f"mujoco.{kind}") if kind in ("egl", "osmesa") else mujoco
        buffer = model.vis.global_
        self._view = mujoco.MjrRect(
            0, 0, min(WIDTH, buffer.offwidth), min(HEIGHT, buffer.offheight)
        )
        self._gl = library.GLContext(self._view.width, self._view.height)
        self._gl.make_current()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._data, self._scene = mujoco.MjData(model), mujoco.MjvScene(model, 10_000)
        self._camera = mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(model, self._camera)
        if model.ncam:
            named = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
            self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
            self._camera.fixedcamid = max(named, 0)

    def frame(self, env: int, obs: Any) -> Any:
        import mujoco

        for name, value in self._envs.state_of(env, _pose).items():
            setattr(self._data, name, value)
        mujoco.mj_forward(self._model, self._data)
        everything = mujoco.MjvOption(), None, self._camera, mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self._model, self._data, *everything, self._scene)
        self._gl.make_current()
        mujoco.mjr_render(self._view, self._scene, self._context)
        image = np.empty((self._view.height, self._view.width, 3), np.uint8)
        mujoco.mjr_readPixels(image, None, self._view, self._context)
        return image[::-1]

    def close(self) -> None:
        self._context.free()
        self._gl.free()


def _pose(state: Any) -> dict[str, Any]:
    if hasattr(state, "pipeline_state"):
        return {"qpos": state.pipeline_state.q}
    return {name: getattr(state.data, name) for name in ("qpos", "mocap_pos", "mocap_quat")}
