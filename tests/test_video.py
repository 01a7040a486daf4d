"""Videos, decoded again: they show the episodes that were scored, at the env's own pace."""

import json
import os
import sys
import tracemalloc
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from toys import MODES, Scripted, needs, vector, zeros

import rollbook as rb
from rollbook.envs.protocol import first_seed
from rollbook.filming.choosing import headless

av = pytest.importorskip("av")
pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning:rollbook.filming.encoding")
SHADE = 20


def decoded(file):
    """(frames, seconds)"""
    with av.open(str(file)) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
        return np.array(frames), pytest.approx(video.duration / av.time_base, abs=0.011)


class Countdown(gym.Env):
    """Lasts 2 to 9 steps, by its seed. Red shows the steps left, and green the last action."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = spaces.Box(0, 9, (1,), np.float32)
    action_space = spaces.Discrete(5)

    def __init__(self, render_mode=None, length=None):
        self.render_mode, self.length, self.steps = render_mode, length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.action = self.length or int(self.np_random.integers(2, 10)), 0
        return np.float32([self.left]), {}

    def step(self, action):
        self.left, self.action, self.steps = self.left - 1, action, self.steps + 1
        return np.float32([self.left]), float(action), self.left == 0, False, {}

    def render(self):
        return self.picture() if self.render_mode == "rgb_array" else None

    def picture(self):
        return np.full((241, 31, 3), [SHADE * (self.left % 10), SHADE * self.action, 0], np.uint8)


def shown(file):
    """Each frame's (steps left, last action)."""
    return (decoded(file)[0][:, 9, 9, :2] / SHADE).round().astype(int).T


def countdowns(lengths, last=0):
    return [left for length in lengths for left in range(length, last - 1, -1)]


class Dice:
    def initial_state(self, num_envs):
        return None

    def act(self, obs, state, *, starts, rng, action_mask):
        return rng.integers(5, size=len(obs)), state


@pytest.mark.parametrize("file", ["v.mp4", "deep/in/V.GIF"])
def test_the_video_shows_the_first_of_the_very_episodes_that_are_scored(file):
    played = rb.record_video(Dice(), Countdown, file, 7, video_episodes=5, num_envs=3, seed=4)
    plain = rb.evaluate(Dice(), Countdown, 7, num_envs=3, seed=4)
    assert played.returns.tolist() == plain.returns.tolist()
    left, actions = shown(file)
    assert left.tolist() == countdowns(plain.lengths[:5])
    by_episode = np.split(actions, np.cumsum(plain.lengths[:4] + 1))
    assert [each.sum() for each in by_episode] == plain.returns[:5].tolist()
    assert decoded(file)[1] == len(left) / 10
    assert [path for path in Path().rglob("*") if path.is_file()] == [Path(file)]


@pytest.mark.parametrize(
    ("file", "options", "frames", "seconds"),
    [
        ("v.mp4", {"action_repeat": 2}, 13, 2.6),
        ("v.mp4", {"video_fps": 125}, 25, 0.2),
        ("v.gif", {"video_fps": 125}, 10, 0.2),  # A GIF cannot be that quick, so it skips frames.
        ("v.gif", {"video_fps": 30}, 25, 25 / 30),
    ],
)
def test_the_video_lasts_as_long_as_the_episode(file, options, frames, seconds):
    rb.record_video(zeros, Countdown, file, env_kwargs={"length": 24}, **options)
    found, duration = decoded(file)
    assert (len(found), duration) == (frames, seconds)


class Inverted(gym.Wrapper):
    def render(self):
        return np.dstack([self.env.render()[..., [1, 0, 2]] / 255, np.ones((241, 31))])


class OldCountdown(Countdown):
    def render(self, mode="human"):
        assert mode == "rgb_array"
        return self.picture()


@pytest.mark.parametrize(
    ("env", "options", "row"),
    [
        (lambda: Countdown(), {}, 0),
        (Countdown, {"env_kwargs": {"render_mode": "human"}}, 0),
        (OldCountdown, {}, 0),
        (lambda: Countdown(), {"wrappers": [Inverted]}, 1),
    ],
)
def test_users_envs_and_wrappers_are_asked_to_draw(env, options, row):
    played = rb.record_video(zeros, env, "v.mp4", 2, **options)
    assert shown("v.mp4")[row].tolist() == countdowns(played.lengths)


def test_a_ready_env_is_left_as_it_was():
    env, before = Countdown(), dict(os.environ)
    played = rb.record_video(zeros, env, "v.gif", 2)
    assert shown("v.gif")[0].tolist() == countdowns(played.lengths)
    assert (env.render_mode, dict(os.environ)) == (None, before)


@pytest.mark.parametrize("mode", MODES)
def test_a_vector_envs_next_episode_never_slips_in(mode):
    played = rb.record_video(zeros, vector([Countdown] * 2, mode), "v.mp4", 3)
    assert shown("v.mp4")[0].tolist() == countdowns(played.lengths, last=mode != "next_step")


class Sighted(Countdown):
    metadata: ClassVar = {"render_modes": []}

    def __init__(self, shape, see):
        super().__init__(length=3)
        self.observation_space, self.see = spaces.Box(0, 255, shape, np.uint8), see

    def reset(self, **options):
        super().reset(**options)
        return self.see(self.left), {}

    def step(self, action):
        _, *rest = super().step(action)
        return self.see(self.left), *rest


@pytest.mark.parametrize(
    ("shape", "newest", "colour"),
    [
        ((40, 40, 3), np.s_[..., 0], [1, 0, 0]),
        ((4, 40, 40), np.s_[-1], [1, 1, 1]),
        ((9, 40, 40), np.s_[-2], [0, 1, 0]),
        ((2, 40, 40, 3), np.s_[-1, ..., 2], [0, 0, 1]),
    ],
)
def test_an_env_that_cannot_draw_shows_its_newest_image_enlarged(shape, newest, colour):
    def see(left):
        obs = np.zeros(shape, np.uint8)
        obs[newest] = 50 * left
        return obs

    rb.record_video(zeros, lambda: Sighted(shape, see), "v.gif")
    frames, _ = decoded("v.gif")
    assert frames.shape == (4, 480, 480, 3)
    assert frames[:, 0, 0].tolist() == np.outer([150, 100, 50, 0], colour).tolist()


def test_memory_does_not_grow_with_the_video():
    def peak(length):
        tracemalloc.start()
        rb.record_video(zeros, Countdown, "v.mp4", 2, env_kwargs={"length": length})
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    assert peak(400) < peak(40) + 2_000_000  # The frames come to 18 MB.


def test_an_env_with_nothing_to_show_is_refused_before_it_is_played():
    env = Scripted()
    with pytest.raises(rb.InputError, match="nothing to record"):
        rb.record_video(zeros, env, "v.mp4")
    assert (env.calls, list(Path().iterdir())) == (0, [])


def test_a_failure_keeps_the_old_video():
    class Failing(Countdown):
        def render(self):
            return self.picture() if self.steps < 2 else Path("sprite.png").read_bytes()

    Path("v.mp4").write_text("old")
    with pytest.raises(rb.InputError, match="cannot draw the env: FileNotFoundError"):
        rb.record_video(zeros, Failing, "v.mp4")
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("v.avi", {}, "ends in .mp4 or .gif"),
        ("folder.mp4", {}, "it is a folder"),
        ("file/v.mp4", {}, "cannot write"),
        ("v.mp4", {"video_episodes": 2}, "video_episodes=2 cannot take effect"),
        ("v.mp4", {"video_episodes": 0}, "video_episodes must be a whole number"),
        ("v.mp4", {"video_fps": 0}, "video_fps must be a number"),
        ("v.mp4", {"video_fps": float("nan")}, "video_fps must be a number"),
    ],
)
def test_bad_input_is_refused_before_anything_is_played(file, options, message):
    Path("folder.mp4").mkdir()
    Path("file").touch()
    env = Countdown()
    with pytest.raises(rb.InputError, match=message):
        rb.record_video(zeros, env, file, **options)
    assert env.steps == 0


@pytest.mark.parametrize("module", ["av", "pygame"])
def test_a_missing_extra_is_named(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"pip install 'rollbook\[video\]'"):
        rb.record_video(zeros, "CartPole-v1", "v.mp4")


def pushing(size):
    return lambda obs: np.full((len(obs), size), 0.5, np.float32)


def firing(obs):
    return np.ones(len(obs), np.int64)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Brax System")
@pytest.mark.parametrize(
    ("env", "policy", "size", "fps", "with_last"),
    [
        pytest.param(*case, marks=needs(*modules), id=case[0])
        for *case, modules in [
            ("CartPole-v1", zeros, (400, 600), 50, True, ["pygame"]),
            ("Hopper-v5", pushing(3), (480, 480), 125, True, ["mujoco", "imageio"]),
            ("ALE/Breakout-v5", firing, (420, 320), 15, True, ["ale_py"]),
            ("envpool/Breakout-v5", firing, (420, 320), 15, True, ["envpool"]),
            ("envpool/CartPole-v1", zeros, (400, 600), 50, True, ["envpool"]),
            ("gymnax/Breakout-MinAtar", zeros, (480, 480), 10, True, ["gymnax"]),
            ("gymnax/Pendulum-v1", pushing(1), (500, 500), 30, False, ["brax", "pygame"]),
            ("brax/inverted_pendulum", pushing(1), (480, 640), 25, False, ["brax"]),
        ]
    ],
)
def test_each_library(env, policy, size, fps, with_last):
    played = rb.record_video(policy, env, "v.mp4", 2, max_episode_steps=5)
    frames, seconds = decoded("v.mp4")
    count = played.lengths.sum() + 2 * with_last
    assert (frames.shape, seconds) == ((count, *size, 3), count / fps)
    assert np.abs(frames[-1].astype(int) - frames[0]).max() > 50  # Something moves.
    assert np.ptp(frames[0].astype(int), axis=2).max() > 10  # It is in colour.


def own_first_frame(name):
    with headless(), gym.make(name, render_mode="rgb_array") as env:
        env.reset(seed=first_seed(0))
        return env.render().astype(int)


@needs("highway_env")
@pytest.mark.parametrize("driver", [None, "dummy"])
def test_highway_env_shows_its_road(driver, monkeypatch):
    name = "highway_env:highway-fast-v0"
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    own = own_first_frame(name)
    if driver:
        monkeypatch.setenv("SDL_VIDEODRIVER", driver)
    rb.record_video(firing, name, "v.mp4", max_episode_steps=2)
    assert own.mean() > 50
    assert np.abs(decoded("v.mp4")[0][0] - own).mean() < 3
    assert os.environ.get("SDL_VIDEODRIVER") == driver


@needs("gymnasium_robotics")
@pytest.mark.parametrize("by_function", [False, True])
def test_a_maze_is_drawn_by_the_env_that_it_holds(by_function):
    name = "gymnasium_robotics:PointMaze_UMaze-v3"
    env = (lambda: gym.make(name, max_episode_steps=2)) if by_function else name
    rb.record_video(lambda obs: np.ones((1, 2), np.float32), env, "v.mp4", max_episode_steps=2)
    own = own_first_frame(name)
    assert own.std() > 20
    assert np.abs(decoded("v.mp4")[0][0] - own).mean() < 3


@needs("envpool")
def test_a_pool_under_a_repeat_keeps_its_pace():
    rb.record_video(zeros, "envpool/CartPole-v1", "v.mp4", action_repeat=2, max_episode_steps=4)
    frames, seconds = decoded("v.mp4")
    assert (len(frames), seconds) == (3, 3 / 25)


@needs("ale_py")
def test_ataris_twin_plays_the_same_whole_games():
    options = {"episodes": 3, "num_envs": 2, "env_kwargs": {"frameskip": 16}}
    played = rb.record_video(firing, "ALE/Breakout-v5", "v.gif", **options)
    plain = rb.evaluate(firing, "ALE/Breakout-v5", **options)
    assert played.lengths.tolist() == plain.lengths.tolist()
    assert len(decoded("v.gif")[0]) == plain.lengths.sum() + 3


@needs("jax", "pygame")
def test_the_command_scores_as_it_does_without_a_video(command):
    rb.train("ppo", "CartPole-v1", steps=256, hidden=(8,), out="run")
    flags = "eval", "run", "--episodes", 3, "--stochastic", "--json"
    plain = json.loads(command(*flags)[1])
    filmed = json.loads(command(*flags, "--video", "v.mp4")[1])
    assert filmed["returns"] == plain["returns"]
    assert len(decoded("v.mp4")[0]) == plain["returns"][0] + 1
    assert "without --video" in command(*flags, "--video-episodes", 2)[2]
