"""The chooser, in simulated loops on a fake clock."""

import random
from collections import Counter

import pytest

from tests.interrupts import each_interrupt
from vecenv.workers.process.chooser import Chooser


class Loop:
    """`costs` has each tactic's seconds for a step: a number, or a function that draws one."""

    def __init__(self, seed=0, noise=0.0, **costs):
        self.costs, self.noise, self.random = costs, noise, random.Random(seed)
        self.chooser = Chooser(next(iter(costs)), lambda seconds: list(self.costs))
        self.now = self.returned = 1000.0
        self.steps, self.slowness = 0, 1.0

    def run(self, seconds, away=lambda step: 0.0, work=lambda tactic: 1):
        """Returns the seconds spent in each tactic, and the steps made. `away` is the caller's own time."""
        spent, first, tactic = Counter(), self.steps, self.chooser.best
        while spent.total() < seconds:
            envs = work(tactic)
            tactic = self.chooser.choose(self.now, self.returned, envs)
            cost = self.costs[tactic]
            cost = (cost(self.random) if callable(cost) else cost) * envs * self.slowness
            if self.noise:
                if self.random.random() < cost / 0.05:  # the machine's speed swings twofold, 20 times a second
                    self.slowness = self.random.uniform(1, 2)
                cost *= self.random.lognormvariate(0, self.noise)
            self.returned = self.now + cost
            self.now = self.returned + away(self.steps)
            self.steps += 1
            spent[tactic] += cost
        return spent, self.steps - first


def share(spent, tactic):
    return spent[tactic] / spent.total()


@pytest.mark.parametrize("best", "abcd")
def test_the_best_is_found_in_tenths_of_a_second(best):
    loop = Loop(**{name: 1e-4 if name == best else 1.5e-4 + i * 1e-4 for i, name in enumerate("abcd")})
    loop.run(0.25)
    assert loop.chooser.best == best


def test_a_small_gain_is_found_too():
    loop = Loop(a=1.05e-4, b=1e-4)
    loop.run(0.25)
    assert loop.chooser.best == "b"


@pytest.mark.parametrize("step", [1e-4, 1e-3, 0.02, 2.0])
def test_trials_cost_little_whatever_a_step_takes(step):
    loop = Loop(a=step, b=1.1 * step, c=2 * step, d=step + 0.004)
    loop.run(max(1, 100 * step))
    spent, steps = loop.run(max(10, 5000 * step))
    assert steps * step > 0.975 * spent.total()
    assert set(spent) == set("abcd")  # none is given up for good


@pytest.mark.parametrize("seed", range(5))
def test_noise_does_not_dislodge_the_best(seed):
    loop = Loop(seed, noise=0.3, a=3e-4, b=2.6e-4, c=2e-4, d=4e-4)
    loop.run(0.5)
    assert share(loop.run(10)[0], "c") > 0.88


@pytest.mark.parametrize("stall", [0.004, 0.06])
def test_a_tactic_that_is_quick_but_for_stalls_loses(stall):
    loop = Loop(stalling=lambda draw: stall if draw.random() < 4e-4 / stall else 1e-4, steady=2e-4)
    loop.run(2)
    assert share(loop.run(20)[0], "steady") > 0.75


def test_it_picks_again_when_load_comes_and_goes():
    quiet, busy = {"sleep": 3e-4, "spin": 1e-4, "gather": 2.5e-4}, {"sleep": 4e-4, "spin": 4e-3, "gather": 3e-4}
    loop = Loop(**quiet)
    for costs, seconds, best in [(quiet, 1, "spin"), (busy, 0.5, "gather"), (busy, 5, "gather"), (quiet, 4, "spin")]:
        loop.costs = costs
        loop.run(seconds)
        assert loop.chooser.best == best


def test_it_picks_again_when_load_has_gone_between_short_bursts():
    loop = Loop(gather=8e-4, spin=8e-3)  # gathered on one core, its pace does not show that the other is free again
    loop.run(0.5)
    loop.costs["spin"] = 4e-4
    loop.run(0.7, lambda step: 0.5 * (step % 60 == 0))
    assert loop.chooser.best == "spin"


@pytest.mark.parametrize(("every", "pause"), [(4, 0.003), (32, 0.015), (50, 0.5), (128, 3600.0)])
def test_a_learners_updates_are_charged_to_no_tactic(every, pause):
    loop = Loop(a=6e-4, b=3e-4, c=9e-4)

    def away(step):
        return pause if step % every == 0 else 1e-5

    loop.run(1, away)
    assert share(loop.run(5, away)[0], "b") > 0.9


@pytest.mark.parametrize("every", [300, 701, 1500])
def test_one_stall_does_not_dislodge_the_best(every):
    loop = Loop(a=1e-4, b=2e-4, c=2.1e-4)
    for _ in range(500):
        loop.run(0.01, lambda step: 0.02 * (step % every == 0))
        assert loop.chooser.best == "a"


def test_a_slow_policy_is_no_pause():
    loop = Loop(a=0.05, b=0.01)
    loop.run(2, lambda step: 0.1)
    assert loop.chooser.best == "b"


def test_steps_of_some_envs_count_for_what_they_do():
    loop = Loop(a=2e-4, b=1e-4)
    loop.run(0.5, work=lambda tactic: 4 if tactic == "b" else 1)
    assert loop.chooser.best == "b"


def test_it_goes_on_choosing_after_an_interrupt():
    for ctrl_c in each_interrupt(within="process/chooser.py"):
        loop = Loop(a=0.02, b=0.01)
        with ctrl_c:
            loop.run(0.5)
        loop.run(2)
        assert loop.chooser.best == "b"
        loop.costs["b"] = 0.06
        loop.run(5)
        assert loop.chooser.best == "a"


def test_a_clock_too_coarse_to_see_a_step_does_no_harm():
    chooser = Chooser("a", lambda seconds: "ab")
    assert {chooser.choose(step // 100 * 0.016, 0.0, step % 2) for step in range(5000)} == {"a", "b"}
