"""Groups, and first-ready stepping."""

import os
import time
from functools import partial

import gymnasium as gym
import pytest

import vecenv
from tests.collection.support import DISABLED, SAME, Vandal, assert_true_rows, buffer_for, rows_by_env
from tests.envs import Counter, counters
from tests.support import MODES, assert_same, eventually
from tests.systems import KILL


@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize("mode", MODES[:2])
def test_groups_give_each_env_the_rows_of_lockstep(mode, groups):
    def collected(**options):
        envs = vecenv.make("CartPole-v1", 5, backend="dummy", autoreset_mode=mode)
        collector = vecenv.Collector(envs, buffer=buffer_for(envs), seed=1, **options)
        goals = [{"steps": 101}, {"steps": 1}, {"episodes": 7}, {"steps": 203}, {"episodes": 1}, {"steps": 50}]
        calls = [collector.collect(**goal) for goal in goals]
        return [(call.steps, sorted(call.episode_returns)) for call in calls], rows_by_env(collector.buffer)

    assert_same(collected(groups=groups), collected())


@pytest.mark.parametrize("mode", MODES)
def test_groups_store_true_rows(build, mode):
    lengths = [1, 2, 3, 4, 5, 6]
    envs = build("dummy", counters(lengths), autoreset_mode=mode)
    collector = vecenv.Collector(envs, Vandal(), buffer_for(envs, info_keys=["t"]), groups=2, pass_context=True)
    assert sorted(collector.collect(episodes=8).episode_lengths) == [1, 1, 2, 2, 3, 4, 5, 6]
    assert collector.collect(steps=50).steps + 24 == len(assert_true_rows(collector.buffer, lengths).obs)


@pytest.mark.slow
def test_groups_are_fixed_and_spread_over_the_workers(build, backend):
    envs, policy, asked = build(backend, counters([2, 3, 4, 5]), autoreset_mode=SAME), Vandal(), []

    def noting(obs, context):
        asked.append(context.env_ids.tolist())
        return policy(obs, context)

    buffer = buffer_for(envs, info_keys=["t"])
    vecenv.Collector(envs, noting, buffer, groups=2, pass_context=True).collect(steps=40)
    assert asked == [[0, 2], [1, 3]] * 10
    assert assert_true_rows(buffer, [2, 3, 4, 5]).env_id.tolist() == [0, 2, 1, 3] * 10


class Marking(Counter):
    def step(self, action):
        (self.folder / f"{self.index}-{self.t}").touch()
        return super().step(action)


@pytest.mark.slow
def test_one_group_steps_while_the_policy_decides_for_the_other(build, tmp_path):
    envs = build("shmem", [partial(type("Marking", (Marking,), {"folder": tmp_path}), i, 9) for i in range(4)])

    def policy(obs):
        if obs[0, 0] == 1:
            assert eventually(lambda: all((tmp_path / f"{i}-{obs[0, 2]}").exists() for i in (0, 2)))
        return obs[:, 2]

    assert vecenv.Collector(envs, policy, groups=2).collect(steps=12).steps == 12


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.slow
def test_groups_outlive_a_worker(build):
    envs = build("shmem", counters([5] * 4), max_restarts=1)
    collector = vecenv.Collector(envs, buffer=buffer_for(envs), groups=2)
    collector.collect(steps=8)
    os.kill(envs.call("pid")[0], KILL)
    stats = collector.collect(steps=60)
    rows = collector.buffer.get(collector.buffer.ids())
    assert stats.restarts == 2 and set(stats.episode_lengths) == {5} and len(rows.obs) == 8 + stats.steps
    assert (rows.next_obs - rows.obs == [0, 0, 1]).all()


def test_what_a_failed_policy_leaves_in_flight_can_be_received(build):
    envs = build("dummy", counters([5] * 4))
    collector = vecenv.Collector(envs, lambda obs: obs[:, 2] + 1 // (1 - int(obs[0, 0])), groups=2)
    with pytest.raises(ZeroDivisionError):
        collector.collect(steps=8)
    assert envs.recv()[4]["env_id"].tolist() == [0, 2]


def test_groups_are_checked(build):
    envs = build("dummy", counters([3, 3]))
    for options, message in [({"groups": 3}, "groups.*1 to 2"), ({"groups": 2, "wait_num": 1}, "groups=2.*wait_num=1")]:
        with pytest.raises(ValueError, match=message):
            vecenv.Collector(envs, **options)
    with pytest.raises(ValueError, match="groups=2.*wrapper"):
        vecenv.Collector(gym.wrappers.vector.RecordEpisodeStatistics(envs), groups=2)


class SlowToReset(Counter):
    """Its second reset lasts until `gate` exists."""

    def __init__(self, gate):
        super().__init__(0, 1)
        self.gate = gate

    def reset(self, **arguments):
        while self.episode == 0 and not self.gate.exists():
            time.sleep(0.01)
        return super().reset(**arguments)


@pytest.mark.timeout(60)
@pytest.mark.slow
def test_a_slow_reset_holds_up_no_other_env(build, tmp_path):
    envs = build("shmem", [partial(SlowToReset, tmp_path / "gate"), partial(Counter, 1, 5)], autoreset_mode=DISABLED)
    seen = []

    def policy(obs):
        seen.extend(obs[:, 0].tolist())
        if seen.count(1) == 200:
            (tmp_path / "gate").touch()
        return obs[:, 2]

    assert vecenv.Collector(envs, policy, wait_num=1).collect(steps=250).steps >= 250
