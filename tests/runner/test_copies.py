"""Envs that have moved to a process each, and only then change what they had in common."""

import logging
import mmap
import os
import random
import time
import warnings
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.support import slow
from vecenv.system.features import LINUX

pytestmark = pytest.mark.skipif(not LINUX, reason="only there do workers fork")

LATE = 8  # the step from which an env makes its change, which is well after the move
WAY_OUT = "num_workers=.*threaded=True"
TOTAL, TASKS, VISITS, LEVELS, FONT, WARNED = 0, list(range(50_000)), np.zeros(9), {"first": 1}, None, False
LOG, MAPPED = logging.getLogger(__name__), np.frombuffer(mmap.mmap(-1, 8))
library = None


class Late(gym.Env):
    observation_space = action_space = spaces.Discrete(100)
    count = level = 0

    def __init__(self):
        self.steps, self.home = 0, os.environ.get("HOME")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        time.sleep(0.002)
        self.steps += 1
        if self.steps >= LATE:
            self.change(action)
        return 0, 0.0, False, False, {}

    def change(self, action):
        pass

    def set_level(self, level):
        Late.level = level

    def where(self):
        return os.getpid()


class Counting(Late):
    def change(self, action):
        Late.count += 1


class Summing(Late):
    def change(self, action):
        global TOTAL
        TOTAL += 1


class TakingTasks(Late):
    def change(self, action):
        TASKS.pop()


class Visiting(Late):
    def change(self, action):
        VISITS[3] += 1


class Holding(Late):
    def __init__(self, world):
        super().__init__()
        self.world = world

    def change(self, action):
        self.world.parts["dice"].random()


class Caching(Late):
    def change(self, action):
        LEVELS[self.steps] = self.steps


class Loading(Late):
    def change(self, action):
        global FONT
        FONT = FONT or SimpleNamespace(uses=0)
        FONT.uses += 1


class Flagging(Late):
    def change(self, action):
        global WARNED
        WARNED = True


class Mapping(Late):
    def change(self, action):
        MAPPED[0] += 1


class Jittering(Late):
    def change(self, action):
        __import__("random").random()  # as within a library, whose code is not read


class Importing(Late):
    def change(self, action):
        global library
        import colorsys as library

        LOG.debug("%s", library.ONE_THIRD)


class Numbered(Late):
    """Action 1 raises."""

    def __init__(self):
        super().__init__()
        Late.count += 1

    def change(self, action):
        if action:
            raise ZeroDivisionError


@pytest.fixture(autouse=True)
def one_worker(monkeypatch):
    monkeypatch.setattr("vecenv.workers.process.pool.usable_cores", lambda: 1)


def moved(env, seed=0, **options):
    """Its next step is the first with a change."""
    envs = vecenv.make(env, 3, **options)
    envs.reset(seed=seed)
    for _ in range(LATE - 1):
        envs.step([0] * 3)
    assert len(set(envs.call("where"))) == 3
    return envs


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (Counting, "Late.count"),
        slow(Summing, "test_copies.TOTAL"),
        slow(TakingTasks, "test_copies.TASKS"),
        slow(Visiting, "test_copies.VISITS"),
        slow(
            partial(Holding, SimpleNamespace(parts={"dice": random.Random(0)})), r"Holding.world.parts\['dice'\]"
        ),
    ],
)
def test_overwriting_is_an_error_that_no_restart_answers(env, name):
    with warnings.catch_warnings(record=True) as caught, moved(env, max_restarts=5) as envs:
        warnings.simplefilter("always")
        with pytest.raises(vecenv.EnvError, match=f"in step: it has changed .*{name}, .*{WAY_OUT}"):
            while True:
                envs.step([0] * 3)
        with pytest.raises(vecenv.EnvError, match="failed earlier"):
            envs.reset()
    assert not caught


@pytest.mark.slow
def test_a_change_in_the_last_step_is_raised_by_close_at_the_latest():
    with pytest.raises(vecenv.EnvError, match=r"Late\.count"), moved(Counting) as envs:
        envs.step([0], env_ids=[1])


@pytest.mark.slow
def test_actors_raise_it_too():
    buffer = vecenv.ReplayBuffer(1000, Late.observation_space, Late.action_space)
    with (
        vecenv.Actors([Counting] * 3, None, None, buffer, max_restarts=5) as actors,
        pytest.raises(vecenv.EnvError, match=rf"Late\.count.*{WAY_OUT}"),
    ):
        while True:
            actors.collect(steps=30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "name"),
    [(Caching, "LEVELS"), (Loading, "FONT"), (Flagging, "WARNED"), (Mapping, "MAPPED"), (Jittering, "of random")],
)
def test_a_change_that_may_be_harmless_is_one_warning(env, name):
    with pytest.warns(RuntimeWarning, match=f"{name}, .*harmless.*{WAY_OUT}") as caught, moved(env) as envs:
        for _ in range(20):
            envs.step([0] * 3)
        envs.reset(seed=1)
    assert len(caught) == 1


@pytest.mark.slow
def test_a_change_that_the_caller_asks_for_is_one_warning():
    with pytest.warns(RuntimeWarning, match=r"Late\.level") as caught, moved(Late) as envs:
        for level in range(1, 20):
            envs.call("set_level", level)
            envs.step([0] * 3)
        assert envs.get_attr("level") == (19, 19, 19)
    assert len(caught) == 1


@pytest.mark.slow
def test_a_constructor_that_runs_again_is_no_error():
    with pytest.warns(RuntimeWarning) as caught, moved(Numbered, max_restarts=1) as envs:
        envs.step([0, 1, 0])
        for _ in range(5):
            envs.step([0] * 3)
    assert len(caught) == 2 and "restarting env 1" in str(caught[0].message) and "Late.count" in str(caught[1].message)


@pytest.mark.slow
@pytest.mark.parametrize("env", [Importing, lambda: gym.wrappers.RecordEpisodeStatistics(Late())])
def test_imports_loggers_and_seeds_are_no_change(env):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with moved(env, seed=None) as envs:
            for seed in range(5):
                envs.step([0] * 3)
                envs.reset(seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"num_workers": 1}, {"threaded": True}])
def test_each_way_out_keeps_the_object_shared(options):
    with vecenv.make(Counting, 3, **options) as envs:
        envs.reset()
        for _ in range(LATE + 1):
            for i in range(3):
                envs.step([0], env_ids=[i])
        assert envs.get_attr("count") == (6, 6, 6)
