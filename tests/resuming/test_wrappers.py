"""Every wrapper of Gymnasium, MiniGrid and SB3's Atari set: stopped at many points, it goes on exactly."""

import inspect
import sys
import types
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from tests.resuming.envs import carried
from tests.support import MODES, assert_same, slow

pytestmark = pytest.mark.filterwarnings("error:.*mid-episode")
NEXT, SAME, _ = MODES


def outcome(envs, action):
    *result, info = envs.step(action)
    return [*result, info.get("final_obs"), info.get("episode", {}).get("r")]


def assert_stops_change_nothing(build, factory, mode=NEXT, stops=(0, 1, 4, 5, 6, 13), episodes=3):
    """Two runners take turns at one run, each loading the other's state, which is followed for further episodes."""
    unbroken, running, other = (build("dummy", [factory], resumable=True, autoreset_mode=mode) for _ in range(3))
    assert_same(running.reset(seed=5)[0], unbroken.reset(seed=5)[0])
    unbroken.action_space.seed(0)
    step = 0
    while episodes:
        if step in stops:
            assert other.load_state_dict(carried(running.state_dict()))[1]["resumed"].all()
            running, other = other, running
        action = unbroken.action_space.sample()
        assert_same(outcome(running, action), expected := outcome(unbroken, action), f"step {step}")
        step += 1
        episodes -= step > max(stops) and bool(expected[2][0] or expected[3][0])


class Picture(gym.Env):
    """Its frames depend on all its actions and draws."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
    render_mode = "rgb_array"
    observation_space = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frame = self.np_random.integers(0, 255, (8, 8, 3), np.uint8)
        return self.frame.copy(), {}

    def step(self, action):
        self.frame += np.uint8(self.np_random.integers(9) + 9 * abs(float(action[0])))
        return self.frame.copy(), float(self.frame[0, 0, 0]), bool(self.np_random.random() < 0.2), False, {}

    def render(self):
        return self.frame.copy()


class Engine(Picture):
    """The same, but it has to be played again."""

    def __init__(self):
        self.simulator = memoryview(b"")


def _in_dict(env):
    return gym.wrappers.TransformObservation(env, lambda obs: {"a": obs}, spaces.Dict(a=env.observation_space))


def _small(env):
    return gym.wrappers.TransformObservation(env, lambda obs: obs[0, 0] / np.float32(1), spaces.Box(0, 255, (3,)))


def _noisy(env):
    rng = np.random.default_rng(0)
    return gym.wrappers.TransformReward(env, lambda reward: reward + rng.random())


def _via_torch(env):
    pytest.importorskip("array_api_compat")
    torch = pytest.importorskip("torch")
    return gym.wrappers.ArrayConversion(gym.wrappers.NumpyToTorch(env), torch, np)


def _via_jax(env):
    pytest.importorskip("array_api_compat")
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    env = gym.wrappers.ArrayConversion(gym.wrappers.JaxToTorch(gym.wrappers.ArrayConversion(env, np, jnp)), torch, jnp)
    return gym.wrappers.JaxToNumpy(env)


ARGUMENTS = {
    "AddWhiteNoise": {"probability_of_noise_per_pixel": 0.3},
    "DelayObservation": {"delay": 2},
    "DiscretizeAction": {"bins": 3},
    "DtypeObservation": {"dtype": np.float32},
    "FrameStackObservation": {"stack_size": 3},
    "ObstructView": {"obstructed_pixels_ratio": 0.3, "obstruction_width": 2},
    "RepeatAction": {"num_repeats": 2},
    "RescaleAction": {"min_action": np.float32(0), "max_action": np.float32(1)},
    "ReshapeObservation": {"shape": (64, 3)},
    "ResizeObservation": {"shape": (4, 4)},
    "StickyAction": {"repeat_action_probability": 0.5},
    "TimeLimit": {"max_episode_steps": 4},
    "TransformAction": {"func": np.sin, "action_space": None},
    "ClipReward": {"max_reward": 99},
}
STACKS = {
    "DiscretizeObservation": lambda env: gym.wrappers.DiscretizeObservation(_small(env), 5),
    "FilterObservation": lambda env: gym.wrappers.FilterObservation(_in_dict(env), ["a"]),
    "RescaleObservation": lambda env: gym.wrappers.RescaleObservation(_small(env), np.float32(0), np.float32(1)),
    "TimeAwareObservation": lambda env: gym.wrappers.TimeAwareObservation(gym.wrappers.TimeLimit(env, 9)),
    "TransformObservation": _in_dict,
    "TransformReward": _noisy,
    "NumpyToTorch": _via_torch,
    "JaxToNumpy": _via_jax,
}
ELSEWHERE = {"vector", "AtariPreprocessing", "RecordVideo", "ArrayConversion", "JaxToTorch"}  # below, or in a stack
NEEDS = {"ResizeObservation": "cv2", "HumanRendering": "pygame"}
GYMNASIUM = [
    slow(name) if "To" in name or name in NEEDS else name for name in gym.wrappers.__all__ if name not in ELSEWHERE
]


@pytest.mark.parametrize("env", [Picture, Engine])
@pytest.mark.parametrize("name", GYMNASIUM)
def test_gymnasiums_wrappers(build, name, env, monkeypatch):
    pytest.importorskip(NEEDS.get(name, "gymnasium"))
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setitem(Picture.metadata, "render_fps", 10_000)
    wrap = STACKS.get(name) or partial(getattr(gym.wrappers, name), **ARGUMENTS.get(name, {}))
    assert_stops_change_nothing(build, lambda: wrap(env()), SAME if env is Engine else NEXT)


def _wrappers_of(module):
    found = inspect.getmembers(pytest.importorskip(module), inspect.isclass)
    return {name: cls for name, cls in found if issubclass(cls, gym.Wrapper) and cls.__module__ == module}


@pytest.mark.slow
def test_minigrids_wrappers(build):
    wrappers = _wrappers_of("minigrid.wrappers")
    arguments = {"NoDeath": {"no_death_types": ("ball",)}, "ReseedWrapper": {"seeds": (1, 2, 3)}}
    arguments["StochasticActionWrapper"] = {"prob": 0.5}
    assert {"PositionBonus", "ActionBonus"} <= wrappers.keys()
    for name, wrapper in wrappers.items():

        def factory(name=name, wrapper=wrapper):
            env = wrapper(gym.make("MiniGrid-Dynamic-Obstacles-5x5-v0", max_steps=5), **arguments.get(name, {}))
            if name == "DirectionObsWrapper":  # which adds a key that its space lacks
                return gym.wrappers.TransformObservation(env, lambda obs: obs["goal_direction"], spaces.Box(-9, 9, ()))
            return env

        assert_stops_change_nothing(build, factory, stops=(1, 5, 8, 13))


def _breakout(steps):
    pytest.importorskip("ale_py")
    return gym.make("ALE/Breakout-v5", frameskip=1, repeat_action_probability=0.25, max_episode_steps=steps)


@pytest.mark.slow
def test_sb3s_atari_wrappers(build):
    wrappers = _wrappers_of("stable_baselines3.common.atari_wrappers")
    monitor = pytest.importorskip("stable_baselines3.common.monitor").Monitor

    def factory():
        env = wrappers["AtariWrapper"](monitor(_breakout(330)), noop_max=5, action_repeat_probability=0.25)
        assert all(f"<{name}<" in str(env) for name in wrappers)
        return env

    assert_stops_change_nothing(build, factory, stops=(20, 45, 90))


@pytest.mark.slow
def test_gymnasiums_atari_wrapper(build):
    def factory():
        return gym.wrappers.AtariPreprocessing(_breakout(200), noop_max=5, terminal_on_life_loss=True)

    assert_stops_change_nothing(build, factory, stops=(20, 60))


@pytest.fixture
def videos(monkeypatch):
    """Stands in for MoviePy's encoder, which is no dependency. Lists each file that is written, with its frames."""
    written = []

    class Clip:
        def __init__(self, frames, fps):
            self.frames = np.array(frames)

        def write_videofile(self, path, logger):
            written.append((Path(path).parent.name, Path(path).name, self.frames))

    module = types.SimpleNamespace(ImageSequenceClip=Clip)
    for name in ("moviepy", "moviepy.video", "moviepy.video.io", "moviepy.video.io.ImageSequenceClip"):
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr("gc.collect", lambda: 0)
    return written


@pytest.mark.parametrize("env", [Picture, Engine])
def test_videos_go_on_with_their_numbers_and_none_is_written_again(build, videos, env, tmp_path):
    def recording(folder):
        return build("dummy", [lambda: gym.wrappers.RecordVideo(env(), tmp_path / folder, bool)], resumable=True)

    first, second, action = recording("first"), recording("second"), np.ones((1, 2), np.float32)
    first.reset(seed=0)
    for _ in range(45):
        first.step(action)
    assert len(videos) > 1
    videos.clear()
    second.load_state_dict(carried(first.state_dict()))
    for envs in (first, second):
        for _ in range(45):
            envs.step(action)
        envs.close()
    ours, theirs = ([video[1:] for video in videos if video[0] == folder] for folder in ("second", "first"))
    assert len(ours) > 3
    assert_same(ours, theirs)
