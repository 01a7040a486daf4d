"""Drawing the states of Brax and Playground envs with MuJoCo."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np

from rollbook.filming.cameras import Camera

HEIGHT, WIDTH = 480, 640  # MuJoCo's default buffer.


class MujocoScene(Camera):
    """Brax's and Playground's own `render` builds a renderer at every call.

    `mujoco.Renderer` would keep to the kind of OpenGL that was chosen when MuJoCo was imported.
    """

    sees_last_state = False

    def __init__(self, state_of: Callable[..., Any], model: Any, fps: float):
        self._state_of, self._model, self.fps = state_of, model, fps
        kind = os.environ.get("MUJOCO_GL")
        library = importlib.import_module(f"mujoco.{kind}") if kind in ("egl", "osmesa") else mujoco
        buffer = model.vis.global_
        size = min(WIDTH, buffer.offwidth), min(HEIGHT, buffer.offheight)
        self._view, self._gl = mujoco.MjrRect(0, 0, *size), library.GLContext(*size)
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
        for name, value in self._state_of(env, _pose).items():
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
