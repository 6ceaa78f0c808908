"""What an env depends on beyond its attributes is named when the state is taken, or is played again."""

import mmap
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.resuming.envs import Simulated, Walk, carried
from tests.resuming.test_runners import assert_goes_on, play
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RNG, VISITS, TABLE, STEPS = np.random.default_rng(0), {"count": 0}, [1.0, 2.0], []
ENGINE = mmap.mmap(-1, 8)


def _visit():
    VISITS["count"] += 1
    return VISITS["count"]


class Unseeded(gym.RewardWrapper):
    def reward(self, reward):
        return reward + random.Random().random()


class UnseededStart(gym.Wrapper):
    def reset(self, **arguments):
        self.unwrapped.wind = np.random.default_rng().random()
        return self.env.reset(**arguments)


class Noisy(gym.RewardWrapper):
    draw = staticmethod(lambda: getattr(np, "ran" + "dom").rand())

    def reward(self, reward):
        return reward + self.draw()


class Rare(Walk):
    def noise(self):
        return random.random() if self.steps % 25 == 24 else 0


class ModuleGenerator(Walk):
    def noise(self):
        return RNG.normal()


class ModuleCounter(Walk):
    def noise(self):
        return _visit()


class ClassCounter(Walk):
    total = 0

    def noise(self):
        type(self).total += 1
        return self.total


class ClassList(Walk):
    seen = []

    def noise(self):
        self.seen.append(0)
        return len(self.seen)


class Ticket:
    issued = 0

    def take(self):
        Ticket.issued += 1
        return Ticket.issued


class Queueing(Walk):
    def __init__(self):
        super().__init__()
        self.noise = Ticket().take


@pytest.mark.parametrize(
    ("odd", "name"),
    [
        (lambda: Unseeded(Walk(0)), "no seed"),
        (lambda: UnseededStart(Walk(0)), "no seed"),
        (lambda: Noisy(Walk(0)), "numpy.random"),
        (Rare, "random.random"),
        (ModuleGenerator, "RNG"),
        (ModuleCounter, "VISITS"),
        (ClassCounter, "ClassCounter.total"),
        (Queueing, "Ticket.issued"),
        (lambda: gym.wrappers.TransformReward(Walk(), lambda reward: reward + RNG.random()), "RNG"),
        (ClassList, "ClassList.seen"),
    ],
)
def test_it_is_named_at_the_save_and_costs_only_that_env(build, odd, name):
    first = build("subproc" if name == "numpy.random" else "dummy", [Walk, odd], resumable=True, num_workers=1)
    second = build("dummy", [Walk, odd], resumable=True)
    first.reset(seed=0)
    play(first, 40)
    with pytest.warns(UserWarning, match=f"^env 1 will not go on.*{name}"):
        state = carried(first.state_dict())
    with pytest.warns(UserWarning, match=f"^env 1 cannot go on.*{name}"):
        assert second.load_state_dict(state)[1]["resumed"].tolist() == [True, False]


class Harmless(Walk):
    """It reads constants, counts its instances, seeds everything, and samples a space that it never seeded."""

    made = 0

    def __init__(self):
        super().__init__()
        Harmless.made += 1
        self.gusts = gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed, options=options)

    def noise(self):
        return TABLE[self.steps % 2] * self.gusts.sample()


class GlobalEngine(Walk):
    """As with PyBullet, no attribute holds its simulator."""

    def reset(self, **arguments):
        ENGINE.write_byte(ENGINE.seek(0) or 0)
        return super().reset(**arguments)

    def noise(self):
        ENGINE[0] += 1
        return ENGINE[0]


def test_constants_and_seeding_everything_cost_nothing(build):
    first = build("dummy", [Harmless] * 2, resumable=True)
    first.reset(seed=0)
    play(first, 20)
    assert_goes_on(first, build("dummy", [Harmless] * 2, resumable=True))


def test_a_simulator_that_lies_in_no_attribute_is_played_again(build):
    first, second = (build("dummy", [partial(GlobalEngine, 0)], resumable=True) for _ in range(2))
    first.reset(seed=0)
    play(first, 20)
    state, expected = first.state_dict(), play(first, 20)
    assert second.load_state_dict(state)[1]["resumed"].all()
    assert_same(play(second, 20), expected)


def test_loading_neither_steps_nor_resets_a_plain_env(build, monkeypatch):
    first, second = (build("dummy", [partial(gym.make, "CartPole-v1")], resumable=True) for _ in range(2))
    first.reset(seed=0)
    play(first, 5)
    for name in ("step", "reset"):
        monkeypatch.setattr(gym.envs.classic_control.CartPoleEnv, name, lambda *_, **__: STEPS.append(0))
    assert second.load_state_dict(first.state_dict())[1]["resumed"].all() and not STEPS


class Tunable(Simulated):
    def __init__(self):
        super().__init__()
        self.engine.append(1)

    def harder(self):
        self.engine[1] += 1

    def noise(self):
        return super().noise() * self.engine[1]


def test_calls_that_changed_a_simulator_for_good_are_made_again_under_allow_pickle(build):
    first, second, third = (build("dummy", [Tunable], resumable=True) for _ in range(3))
    first.call("harder")
    first.reset(seed=0)
    for _ in range(2):
        first.call("harder")
        play(first, 31)
    with pytest.warns(UserWarning, match="harder, which only allow_pickle=True makes again"):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(carried(first.state_dict()), allow_pickle=True)
    assert third.load_state_dict(carried(second.state_dict()), allow_pickle=True)[1]["resumed"].all()
    assert_same(play(third, 40), play(first, 40))


class NoisyVector(gym.vector.VectorRewardWrapper):
    def rewards(self, rewards):
        return rewards + np.random.rand()


def test_a_vector_wrapper_that_draws_from_a_global_stream_is_named(build):
    collector = vecenv.Collector(NoisyVector(build("dummy", [Walk] * 2, resumable=True)), seed=0)
    collector.collect(steps=10)
    with pytest.warns(UserWarning, match="does not cover np.random.rand"):
        collector.state_dict()
