"""What outlasts an episode comes back, or is named when the state is taken; and a state runs no code."""

import itertools
import json
import os
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.resuming.envs import Simulated, Walk, carried
from tests.resuming.released import STATES, parts_of_a_run, prepare, visited_simulator, visited_walk
from tests.resuming.test_runners import assert_goes_on, play
from tests.resuming.test_wrappers import assert_stops_change_nothing
from tests.support import ROOT, assert_same, eventually
from tests.support import alive as is_alive
from tests.systems import KILL
from vecenv.resume import recorder

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def local(build):
    return lambda factory, count=2, **options: build("dummy", [factory] * count, **{"resumable": True} | options)


@pytest.fixture(params=[1e-9, 1e9], ids=["rare checkpoints", "a checkpoint at each reset"])
def checkpoints(request, monkeypatch):
    monkeypatch.setattr(recorder, "_CHECKPOINT_SHARE", request.param)


class Counting(Walk):
    episodes = 0

    def reset(self, **arguments):
        self.episodes += 1
        return super().reset(**arguments)

    def noise(self):
        return super().noise() * self.episodes

    def promote(self):
        self.level += 1
        return self.level

    def export(self, path):
        Path(path).write_text("exported")


class CountingEngine(Counting, Simulated):
    pass


class Tally:
    def __init__(self):
        self.count = 0


class Bonus(gym.RewardWrapper):
    """It keeps objects in a dict, and draws from the generator of the env."""

    def __init__(self, env):
        super().__init__(env)
        self.seen = {}

    def reward(self, reward):
        tally = self.seen.setdefault(int(self.np_random.integers(3)), {"tally": Tally()})["tally"]
        tally.count += 1
        return reward + tally.count


class Smoothed(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.net = (torch := pytest.importorskip("torch")).nn.Identity()
        self.mean = torch.zeros(())

    def reward(self, reward):
        self.mean = 0.9 * self.mean + reward
        return float(self.mean)


@pytest.mark.usefixtures("checkpoints")
@pytest.mark.parametrize("env", [Counting, CountingEngine])
@pytest.mark.parametrize("wrapper", [gym.Wrapper, Bonus, pytest.param(Smoothed, marks=pytest.mark.slow)])
def test_counts_objects_and_tensors_go_on(build, env, wrapper):
    assert_stops_change_nothing(build, lambda: wrapper(env()), stops=range(0, 40, 3))


@pytest.mark.parametrize("env", [Counting, CountingEngine])
@pytest.mark.parametrize(("name", "times"), [("promote", 1), ("level_up", 334)])
def test_calls_last_without_being_made_again(local, env, name, times):
    first, second = local(env), local(env)
    first.reset(seed=0)
    for turn in range(3):
        play(first, 13, turn)
        for _ in range(times):
            first.call(name)
    play(first, 1)
    assert_goes_on(first, second)
    assert second.get_attr("level") == (3 * times,) * 2


@pytest.mark.parametrize("env", [Counting, CountingEngine])
def test_a_state_calls_no_method(local, env, tmp_path):
    first, path = local(partial(env, 0)), tmp_path / "file"
    first.reset(seed=0)
    first.call("export", str(path))
    path.write_text("mine")
    assert_goes_on(first, second := local(partial(env, 0)))
    local(partial(env, 0)).load_state_dict(second.state_dict(), allow_pickle=True)
    assert path.read_text() == "mine"


def test_a_call_that_changed_a_simulator_in_the_open_episode_needs_allow_pickle(local):
    first, second = local(partial(Simulated, 0)), local(partial(Simulated, 0))
    first.reset(seed=0)
    first.call_at([1], "kick")
    play(first, 2)
    with pytest.warns(UserWarning, match="^env 1 cannot.*kick.*allow_pickle=True"):
        second.load_state_dict(first.state_dict())
    assert second.load_state_dict(first.state_dict(), allow_pickle=True)[1]["resumed"].all()
    assert_same(play(second, 9), play(first, 9))


@pytest.mark.slow
def test_a_mujoco_models_parameters_last(local):
    pytest.importorskip("mujoco")

    class Heavier(gym.Wrapper):
        def load(self):
            self.unwrapped.model.opt.gravity[2] *= 2
            self.unwrapped.model.body_mass[1] += 1

    first, second = (local(lambda: Heavier(gym.make("Hopper-v5")), 1) for _ in range(2))
    first.reset(seed=0)
    first.call("load")
    play(first, 70)
    assert_goes_on(first, second, 100)


class Numbered(Bonus):
    def __init__(self, env):
        super().__init__(env)
        self.parts = {"numbers": itertools.count()}


class Scheduled(Counting):
    def __init__(self):
        super().__init__()
        self.levels = (level for level in range(99))


@pytest.mark.parametrize(
    ("odd", "path"),
    [(lambda: Numbered(Counting()), r"Numbered.parts\['numbers'\]"), (lambda: Bonus(Scheduled()), "Scheduled.levels")],
)
def test_what_cannot_be_saved_is_named_and_costs_one_episode(build, odd, path):
    first, second = (build("dummy", [lambda: Bonus(Counting()), odd], resumable=True) for _ in range(2))
    first.reset(seed=0)
    play(first, 30)
    with pytest.warns(UserWarning, match=f"^env 1 will not go on.*{path}"):
        state = carried(first.state_dict())
    with pytest.warns(UserWarning, match=f"^env 1 cannot go on.*{path}"):
        assert second.load_state_dict(state)[1]["resumed"].tolist() == [True, False]
    assert second.get_attr("episodes")[1] == first.get_attr("episodes")[1] + 1
    assert counts(second) == counts(first)


def counts(envs):
    return [{key: one["tally"].count for key, one in seen.items()} for seen in envs.get_attr("seen")]


class Canvas(Walk):
    """Its large array is as it was made after each reset, and a random constant is its own."""

    def __init__(self):
        super().__init__()
        self.canvas, self.bias = np.zeros(1 << 17), np.random.default_rng().random()

    def reset(self, **arguments):
        self.canvas[:] = 0
        return super().reset(**arguments)

    def noise(self):
        self.canvas[0] += self.bias
        return self.canvas[0]


def test_large_arrays_and_random_constants_come_back_in_new_envs_and_used_ones(local):
    first, second = local(Canvas, 1), local(Canvas, 1)
    for seed in range(2):
        first.reset(seed=seed)
        assert_goes_on(first, second, 5)


def test_the_last_info_comes_back(local):
    first = local(Walk)
    first.reset(seed=0)
    info = first.step(np.ones((2, 2), np.float32))[4]
    assert_same(local(Walk).load_state_dict(carried(first.state_dict()))[1]["at"], info["at"])


class Breaking(gym.Wrapper):
    error = None

    def step(self, action):
        if self.error == "interrupt":
            self.error = None
            raise KeyboardInterrupt
        return self.env.step(action if self.error is None else "no action")


@pytest.mark.parametrize("resumable", [True, False])
@pytest.mark.parametrize(("kind", "error"), [("dummy", "interrupt"), ("dummy", "failure"), ("subproc", "failure")])
def test_a_state_after_ctrl_c_or_a_failure_keeps_the_statistics(build, local, kind, error, resumable):
    def factory():
        return Breaking(gym.wrappers.NormalizeObservation(Walk(0)))

    first, second = build(kind, [factory] * 2, resumable=resumable), local(factory, resumable=resumable)
    first.reset(seed=0)
    play(first, 20)
    first.set_attr("error", error)
    with pytest.raises((KeyboardInterrupt, Exception)):
        play(first, 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was interrupted or had failed")
        assert not second.load_state_dict(carried(first.state_dict()))[1]["resumed"].any()
    assert [round(one.count) for one in second.get_attr("obs_rms")] == [22, 22]


def _played():
    return Bonus(gym.wrappers.NormalizeReward(CountingEngine()))


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.slow
def test_the_other_envs_of_a_crashed_worker_lose_nothing(build, local, loaded):
    envs = build("subproc", [lambda: Bonus(Counting()), _played], resumable=True, max_restarts=1, num_workers=1)
    twin = build("dummy", [lambda: Bonus(Counting()), _played], resumable=True)
    for one in (envs, twin):
        one.reset(seed=0)
        one.call("promote")
        play(one, 50)
    if loaded:
        envs.load_state_dict(twin.state_dict())
    os.kill(pid := envs.call("pid")[0], KILL)
    assert eventually(lambda: not is_alive(pid))
    with pytest.warns(RuntimeWarning, match="playing envs 0, 1 back"):
        assert_same(play(envs, 40), play(twin, 40))
    assert counts(envs) == counts(twin)
    assert_goes_on(envs, twin)


@pytest.mark.parametrize("name", STATES)
def test_a_runners_state_of_version_1_loads_whole(local, name):
    state = json.loads((ROOT / "tests/data/runners-v1.json").read_text())[name]
    resumed, unbroken, third = (local(STATES[name]) for _ in range(3))
    prepare(unbroken, name)
    if name == "calls":
        with pytest.raises(ValueError, match="'level_up', 'push' again.*allow_pickle=True"):
            resumed.load_state_dict(state)
    assert resumed.load_state_dict(state, allow_pickle=name == "calls")[1]["resumed"].all()
    third.load_state_dict(carried(resumed.state_dict()), allow_pickle=name == "calls")
    expected = play(unbroken, 40)
    assert_same(play(resumed, 40), expected)
    assert_same(play(third, 40), expected)
    if name == "wrappers":
        assert resumed.get_attr("visits") == unbroken.get_attr("visits")


def test_an_env_whose_episode_has_ended_is_not_stepped_as_it_is_loaded(local):
    first, second = (local(partial(gym.make, "CartPole-v1"), 1) for _ in range(2))
    first.reset(seed=0)
    while not first.step(np.ones(1, int))[2][0]:
        pass
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_goes_on(first, second)
    assert not caught


def test_a_run_of_version_1_with_states_of_version_2_loads_whole(build):
    runners = [build("dummy", [visited_walk, visited_simulator], resumable=True) for _ in range(2)]
    resumed, unbroken = map(parts_of_a_run, runners)
    unbroken["collector"].collect(steps=30)
    assert vecenv.load_run(ROOT / "tests/data/run-v1.run", **resumed)["steps"] == 30
    for parts in (resumed, unbroken):
        parts["collector"].collect(steps=100)
    ours, theirs = (parts["buffer"].sample(50) for parts in (resumed, unbroken))
    assert_same([ours.obs, ours.reward], [theirs.obs, theirs.reward])
    assert runners[0].get_attr("visits") == runners[1].get_attr("visits")
