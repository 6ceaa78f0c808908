"""Ctrl-C at every point of each operation: a reset mends the runner, and a close leaves nothing."""

import contextlib
import gc
from functools import partial

import numpy as np
import psutil
import pytest

import vecenv
from tests.envs import Counter, counters, strike
from tests.interrupts import each_interrupt
from tests.support import slow
from tests.systems import FORK, open_files
from vecenv.runner.backends import BACKENDS

pytestmark = pytest.mark.filterwarnings("ignore:restarting", "ignore:.*fork.*:DeprecationWarning")

ZEROS = np.zeros(2, int)
LONG = 10**9
STRIKES = {98: "raise", 99: "sigkill"}


class Trapped(Counter):
    def step(self, action):
        strike(STRIKES.get(action))
        return super().step(action)


TRAPPED = [partial(Trapped, i) for i in range(2)]
OPERATIONS = {
    "reset": lambda envs: envs.reset(seed=1),
    "reset of one": lambda envs: envs.reset(env_ids=[1]),
    "step": lambda envs: envs.step(ZEROS),
    "step of a list": lambda envs: envs.step([0], env_ids=[1]),
    "send": lambda envs: (envs.send(ZEROS), envs.recv(1), envs.recv()),
    "step_async": lambda envs: (envs.step_async(ZEROS), envs.step_wait()),
    "reset_async": lambda envs: (envs.reset_async(), envs.reset_wait(30)),
    "call_async": lambda envs: (envs.call_async("t"), envs.call_wait()),
    "reset over a step": lambda envs: (envs.step_async(ZEROS), envs.reset()),
    "restart": lambda envs: envs.step(np.array([0, 98])),
}
NO_INFOS = {"info_keys": ()}  # such steps take the shortest way
KINDS = [
    ("dummy", {}),
    slow("shmem", {}),
    slow("shmem", NO_INFOS),
    slow("shmem", {"caller_steps": True}),
    slow("subproc", {}),
]


def assert_mended(envs):
    assert envs.reset()[0][:, [0, 2]].tolist() == [[0, 0], [1, 0]]
    for t in (1, 2):
        obs, reward, *_ = envs.step(np.array([10, 20]))
        assert obs[:, 2].tolist() == [t, t] and reward.tolist() == [t + 0.1, t + 0.2]


@pytest.mark.parametrize(("name", "options"), KINDS)
@pytest.mark.slow
def test_a_reset_mends_every_operation(build, name, options):
    envs = build(name, TRAPPED, max_restarts=1, **options)
    envs.set_attr("length", LONG)
    for operation in OPERATIONS.values():
        assert_mended(envs)
        # Infos multiply the points, with code that the dummy backend goes through as well.
        for ctrl_c in each_interrupt(every=1 if name == "dummy" or options == NO_INFOS else 7):
            with ctrl_c:
                operation(envs)
            assert_mended(envs)
            assert envs.get_attr("length") == (LONG, LONG)


@pytest.mark.parametrize(("name", "options"), KINDS)
@pytest.mark.slow
def test_a_reset_mends_its_own_mending(build, name, options):
    envs = build(name, TRAPPED, **options)
    envs.reset()
    for ctrl_c in each_interrupt():
        for first in each_interrupt(every=10):  # until one comes while a step is under way
            with first:
                envs.step([0, 0])
            try:
                envs.get_attr("t")
            except vecenv.VecEnvError:
                break
        assert first.fired
        with ctrl_c:
            envs.reset()
        assert_mended(envs)


@pytest.mark.parametrize(("name", "options"), [KINDS[0], KINDS[1]])
@pytest.mark.slow
def test_a_setting_reaches_all_envs_or_none_and_outlives_a_restart(build, name, options):
    envs = build(name, TRAPPED, max_restarts=1, **options)
    envs.set_attr("length", LONG)
    for ctrl_c in each_interrupt():
        with ctrl_c:
            envs.set_attr("length", LONG + ctrl_c.point)
            envs.set_reset_options({"level": ctrl_c.point})
        assert_mended(envs)
        before = settings(envs)
        assert before[0] == before[1] and (ctrl_c.fired or before[0] == (LONG + ctrl_c.point, {"level": ctrl_c.point}))
        envs.step([98, 98])
        envs.step(ZEROS)
        assert settings(envs) == before


def settings(envs):
    """Each env's length, and the options of an autoreset."""
    envs.call("run", lambda env: setattr(env, "t", env.length))
    envs.step(ZEROS), envs.step(ZEROS)
    return envs.call("run", lambda env: (env.length, env.resets[-1][1]))


# Each run of these starts a process. The many points in vecenv/system lie in stretches that hold Ctrl-C back.
RUNNER, WORKERS = "vecenv/runner/", "vecenv/workers/"
STRIDES = [(RUNNER, 7), (WORKERS, 11)]


@contextlib.contextmanager
def leaving_nothing():
    me = psutil.Process()
    before = open_files(), set(me.children(recursive=True))
    yield
    assert set(me.children(recursive=True)) <= before[1]
    assert open_files() <= before[0] or (gc.collect() and open_files() <= before[0])


@pytest.mark.parametrize(("part", "every"), STRIDES)
@pytest.mark.slow
def test_a_restart_after_a_crash_keeps_the_settings(part, every):
    with leaving_nothing(), vecenv.ShmemVectorEnv(TRAPPED, context=FORK, max_restarts=1, num_workers=2) as envs:
        envs.set_attr("length", LONG)
        envs.reset()
        for ctrl_c in each_interrupt(every=every, within=part):
            with ctrl_c:
                envs.step(np.array([0, 99]))
            assert_mended(envs)
            assert envs.get_attr("length") == (LONG, LONG)


@pytest.mark.parametrize(("part", "every"), STRIDES)
@pytest.mark.slow
def test_an_interrupted_constructor_leaves_nothing(part, every):
    for ctrl_c in each_interrupt(every=every, within=part):
        with leaving_nothing():
            made = []
            with ctrl_c:
                made.append(vecenv.ShmemVectorEnv(counters([9]), context=FORK))
            for envs in made:
                envs.close()


@pytest.mark.parametrize(
    ("name", "part", "every"), [("dummy", "vecenv/", 1), ("shmem", RUNNER, 3), ("shmem", WORKERS, 11)]
)
@pytest.mark.slow
def test_a_second_close_finishes_an_interrupted_one(name, part, every, tmp_path):
    class Tidy(Counter):
        def close(self):
            (tmp_path / str(self.index)).touch()

    for ctrl_c in each_interrupt(every=every, within=part):
        with leaving_nothing():
            envs = BACKENDS[name]([partial(Tidy, i) for i in range(3)], context=FORK, num_workers=1)
            with ctrl_c:
                envs.close()
            envs.close()
        closed = [path.unlink() for path in tmp_path.iterdir()]
        assert envs.closed and (name != "dummy" or len(closed) >= 2)  # the env that was closing is not asked twice
