"""Per-env control and first-ready stepping."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

import vecenv
from tests.envs import Counter, Sampler, counters
from tests.support import MODES, assert_same, every_backend


@pytest.mark.filterwarnings("ignore:.*had no attribute")
def test_rows_follow_env_ids(build, backend):
    envs = build(backend, counters([9] * 4))
    envs.reset()
    obs, reward, _, _, info = envs.step(np.array([30, 0, 20]), env_ids=np.array([3, 0, 2]))
    assert obs.tolist() == [[3, 0, 1], [0, 0, 1], [2, 0, 1]]
    assert (reward.tolist(), info["who"].tolist()) == ([1.3, 1.0, 1.2], [3, 0, 2])
    assert envs.reset(env_ids=[2, 1], seed=10)[0].tolist() == [[2, 1, 0], [1, 1, 0]]
    assert envs.get_attr("np_random_seed", [2, 1]) == (12, 11)
    envs.set_attr("tag", ["c", "a"], env_ids=[3, 0])
    envs.set_attr("tag", ["x", "y"], env_ids=[1, 2], broadcast=True)
    assert envs.get_attr("tag") == ("a", ["x", "y"], ["x", "y"], "c")
    assert envs.call_at([3, 1], "run", function=lambda env: env.t) == (1, 0)
    assert [frame[0, 0, 0] for frame in envs.render([3, 0])] == [3, 0]
    assert envs.step([], env_ids=[])[0].shape == (0, 3)


def test_bad_ids_and_actions_step_nothing(build, backend):
    envs = build(backend, counters([9] * 3))
    envs.reset()
    for actions, ids, error in [
        ([0, 0], [1, 1], ValueError),
        ([0], [-1], ValueError),
        ([0], [3], ValueError),
        ([0], [0.0], TypeError),
        ([0, 0, 0], [True, False, True], TypeError),
        ([0, 0], None, ValueError),
        (np.zeros(4, int), None, ValueError),
        (np.zeros((3, 2), int), None, vecenv.SpaceMismatch),
        ([0, 0, [0]], None, vecenv.SpaceMismatch),
        (0, None, TypeError),
    ]:
        for method in (envs.step, envs.send):
            with pytest.raises(error):
                method(actions, ids)
    assert envs.step([0, 0, 0])[0][:, 2].tolist() == [1, 1, 1]


def test_seeds(build, backend):
    envs = build(backend, counters([9] * 3))
    envs.reset(seed=np.int64(7))
    envs.reset(seed=[1, None, 3])
    assert envs.np_random_seed == (1, 8, 3)
    sequence = np.random.SeedSequence(5)
    envs.reset(seed=sequence)
    assert sequence.n_children_spawned == 0
    assert envs.np_random_seed == tuple(int(child.generate_state(1)[0]) for child in sequence.spawn(3))
    for seed, error in (([1, 2], ValueError), (-1, ValueError), (1.5, TypeError)):
        with pytest.raises(error, match="seed"):
            envs.reset(seed=seed)


@pytest.mark.parametrize("mode", MODES[:2])
def test_reset_options_reach_every_later_autoreset(build, backend, mode):
    envs = build(backend, counters([1, 1]), autoreset_mode=mode)
    envs.reset()
    options = {"level": 2}
    envs.set_reset_options(options, env_ids=[1])
    options["level"] = 3
    for _ in range(4):
        envs.step([0, 0])
    plain, hard = envs.get_attr("resets")
    assert plain[-2:] == [(None, None)] * 2 and hard[-2:] == [(None, {"level": 2})] * 2


@pytest.mark.parametrize("mode", MODES[:2])
@every_backend
def test_first_ready_trajectories_equal_lockstep(build, backend, mode):
    factories = [partial(Sampler, spaces.Dict(box=spaces.Box(0, 1, (2,)), text=spaces.Text(3)))] * 5

    def actions(count):
        return {"box": np.zeros((count, 2), np.float32), "text": ("a",) * count}

    def row(result, i):
        return result[0]["box"][i], result[0]["text"][i], result[1][i], result[2][i]

    lockstep, envs = (build(name, factories, autoreset_mode=mode) for name in ("dummy", backend))
    lockstep.reset(seed=0), envs.reset(seed=0)
    seen = [[] for _ in range(5)]
    envs.send(actions(5))
    while min(map(len, seen)) < 20:
        result = envs.recv(2)
        ids = result[4]["env_id"]
        assert len(ids) == 2
        for at, i in enumerate(ids):
            seen[i].append(row(result, at))
        envs.send(actions(2), ids)
    for t in range(20):
        result = lockstep.step(actions(5))
        assert_same([steps[t] for steps in seen], [row(result, i) for i in range(5)])


@pytest.mark.slow
def test_a_slow_env_holds_up_only_itself(build, process_backend):
    # Env 1 is slow, and comes after env 0 in their worker.
    envs = build(process_backend, [partial(Counter, i, 99, delay=2.0 * (i == 1)) for i in range(4)])
    envs.reset()
    envs.send([0] * 4)
    assert sorted(envs.recv(3)[4]["env_id"]) == [0, 2, 3]
    obs, reward, _, _, info = envs.recv(timeout=0.01)
    assert (obs.shape, reward.shape, info["env_id"].shape) == ((0, 3), (0,), (0,))
    assert envs.step([0], env_ids=[3])[0].tolist() == [[3, 0, 2]]
    for misuse in (lambda: envs.send([0], [1]), lambda: envs.reset(env_ids=[1]), lambda: envs.get_attr("t")):
        with pytest.raises(AlreadyPendingCallError, match="env 1: in flight"):
            misuse()
    assert envs.reset()[0].tolist() == [[i, 1, 0] for i in range(4)]
    with pytest.raises(NoAsyncCallError):
        envs.recv()


def test_actions_of_two_dtypes_in_flight(build, backend):
    envs = build(backend, counters([9] * 4), num_workers=1)
    envs.reset()
    envs.send(np.int64([11, 22]), [0, 1])
    envs.send(np.uint8([33, 44]), [2, 3])
    assert envs.recv()[1].tolist() == [1.11, 1.22, 1.33, 1.44]


@pytest.mark.slow
def test_large_messages_both_ways_do_not_deadlock(build, process_backend):
    envs = build(process_backend, [partial(Sampler, spaces.Box(0, 1, (600_000,)))] * 4, num_workers=1)
    envs.reset(seed=0)
    envs.send([np.zeros(600_000, np.float32)] * 4)
    assert envs.recv()[0].shape == (4, 600_000)


@pytest.mark.parametrize("name", ["dummy", "subproc", "shmem"])
def test_reset_takes_options_for_each_env(build, name):
    envs = build(name, counters([9] * 4, width=39_000), max_restarts=1)
    obs, info = envs.reset(seed=10, options=[{"task": 0}, None, {"task": 2}, {}])
    assert obs[:, 0].tolist() == info["who"].tolist() == [0, 1, 2, 3]
    obs, info = envs.reset(env_ids=[1, 0], options=({"task": 1}, {"task": 5}))
    assert obs[:, :2].tolist() == [[1, 1], [0, 1]] and info["who"].tolist() == [1, 0]
    for wrong, words in [([{}] * 3, "each of 4 envs.*has 3"), ([], "has 0"), ([{"reset_mask": 1}] * 4, "env_ids")]:
        with pytest.raises(ValueError, match=words):
            envs.reset(options=wrong)
    assert envs.get_attr("resets") == (
        [(10, {"task": 0}), (None, {"task": 5})],
        [(11, None), (None, {"task": 1})],
        [(12, {"task": 2})],
        [(13, {})],
    )


def test_resets_stay_in_flight_beside_held_steps(build):
    envs = build("shmem", counters([1] * 4), autoreset_mode="SameStep")
    envs.reset()
    envs.stepper.send_resets({0: vecenv.Job(seed=1)})
    envs.stepper.send(np.zeros(2, int), [2, 3], hold=True)
    seen = {}
    while len(seen) < 3:
        ids, (obs, _, terminated, truncated, _) = envs.stepper.receive_steps()
        seen |= dict(zip(ids, zip(obs[:, 1:].tolist(), (terminated | truncated).tolist(), strict=True), strict=True))
        assert {2, 3} <= seen.keys()
    assert seen == {0: ([1, 0], False), 2: ([0, 1], True), 3: ([0, 1], True)}
