import os
import signal
import threading
import time
import traceback
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import vecenv
from tests.collection.actors.support import fill, true_rows
from tests.collection.policies import Indexed, Marking, Pictured, weights_of
from tests.interrupts import each_interrupt
from tests.support import alive, assert_same, eventually, every_backend, printed, run_script, start_script
from tests.systems import GUARDS, KILL, open_files

STACKED = {"frame_stack": {"stack": 3}}


def memory_of(buffer):
    return [type(storage).__name__ for pool in buffer.core.store.pools for storage in pool.storages]


# What is collected


@every_backend
@pytest.mark.slow
def test_steps_and_episodes_on_every_backend(actors_of, backend):
    actors = actors_of(backend=backend, pass_context=True)
    buffer = fill(actors, info_keys=["t"])
    actors.set_weights(weights_of(7))
    first, second = actors.collect(steps=9), actors.collect(steps=2400)
    rows = true_rows(buffer)
    assert (first.steps, second.steps) == (12, 2400) and np.bincount(rows.env_id).tolist() == [603] * 4
    assert (rows.extras["weights"] == 7).all() and (rows.next_info["t"] == rows.next_obs[:, 2]).all()
    assert first.episode_lengths.tolist() == [3] and first.episode_returns == pytest.approx([6.03])
    assert first.final_infos[0]["t"] == 3 and len(second.episode_lengths) == sum(603 // n for n in (3, 4, 5, 6)) - 1
    buffer.clear()
    stats = actors.collect(episodes=7)
    assert sorted(stats.episode_lengths) == [3, 3, 4, 4, 5, 5, 6] and len(true_rows(buffer)) == stats.steps == 30
    assert actors.get_attr("index") == (0, 1, 2, 3) and actors.call("run", lambda env: env.length) == (3, 4, 5, 6)


@pytest.mark.parametrize("make_policy", [None, lambda actor: lambda obs: (obs[:, 2] > 0).astype(int)])
@pytest.mark.slow
def test_each_envs_rows_are_the_collectors(actors_of, make_policy):
    actors = actors_of(make_policy, "CartPole-v1", 5, seed=3)
    ours = fill(actors)
    actors.collect(steps=3000)
    with vecenv.make("CartPole-v1", 5, backend="dummy") as envs:
        theirs = vecenv.ReplayBuffer(10_000, envs.single_observation_space, envs.single_action_space)
        vecenv.Collector(envs, make_policy and make_policy(None), theirs, seed=3).collect(steps=4000)
    for i in range(5):
        a, b = (one.get(one.ids()[one.get(one.ids()).env_id == i][:600]) for one in (ours, theirs))
        for name in ("obs", "action", "reward", "next_obs", "terminated", "truncated"):
            assert_same(getattr(a, name), getattr(b, name))


@pytest.mark.slow
def test_a_seed_gives_one_buffer_however_the_actors_are_delayed(actors_of):
    def make_policy(slow, actor):
        def policy(obs):
            time.sleep(0.002 * (actor.index == slow))
            return np.random.randint(2, size=len(obs))

        return policy

    batches = []
    for slow in (0, 1):
        actors = actors_of(partial(make_policy, slow), "CartPole-v1")
        buffer = fill(actors)
        returns = [actors.collect(steps=1200).episode_returns, actors.collect(episodes=5).episode_returns]
        rows = buffer.get(buffer.ids())
        batches.append([rows.obs, rows.action, rows.env_id, returns])
    assert_same(*batches)


@pytest.mark.parametrize(
    ("backend", "options", "memory"),
    [
        ("shmem", {}, ["Shared", "Plain", "Shared", "Objects"]),
        ("shmem", STACKED | {"sampler": vecenv.Prioritized()}, ["Shared", "Plain", "Objects", "Shared"]),
        ("shmem", STACKED | {"compress": True}, ["Compressed", "Plain", "Objects", "Compressed"]),
        ("shmem", {"directory": True}, ["OnDisk"] * 3 + ["Objects"]),
        ("subproc", {}, ["Plain"] * 3 + ["Objects"]),
    ],
)
@pytest.mark.slow
def test_large_frames_through_wrap_around(actors_of, tmp_path, backend, options, memory):
    actors, evicted = actors_of(backend=backend, wrappers=[Pictured]), []
    options = options | ({"directory": tmp_path} if "directory" in options else {})
    buffer = fill(actors, 100, on_evict=lambda batch: evicted.append(len(batch)), **options)
    assert memory_of(buffer) == memory
    sizes = []
    for _ in range(6):
        actors.collect(steps=200)
        true_rows(buffer)
        sizes.append(len(buffer.core.store.pools[0].in_use()))
    assert sum(evicted) == 1100 and sizes[-1] < 280  # with four chunks of 12 on loan to each actor
    buffer.save(tmp_path / "saved")
    true_rows(vecenv.ReplayBuffer.load(tmp_path / "saved"))


@pytest.mark.slow
def test_a_buffer_keeps_its_rows_when_its_frames_become_shared_and_after_a_load(actors_of):
    first, second = actors_of(wrappers=[Pictured], backend="dummy"), actors_of(wrappers=[Pictured])
    buffer = fill(first, 200)
    first.collect(steps=40)
    state, second.buffer = buffer.state_dict(), buffer
    for actors in (second, first, second):
        actors.collect(steps=20)
    assert len(true_rows(buffer, gaps=True)) == 100 and "Shared" in memory_of(buffer)
    buffer.load_state_dict(state)
    second.collect(steps=20)
    with second.running():
        for _ in range(5):
            buffer.load_state_dict(state)
            assert eventually(lambda: len(buffer) > 40)
    second.close()
    true_rows(buffer, gaps=True)


@pytest.mark.posix
@pytest.mark.slow
def test_actors_let_go_of_a_replaced_buffers_memory(actors_of):
    actors, counts = actors_of(wrappers=[Pictured]), []
    for _ in range(4):
        buffer = fill(actors, 200)
        actors.collect(steps=20)
        worker = psutil.Process(int(buffer.get([0]).extras["pid"][0]))
        actors.buffer = None
        counts.append(worker.num_fds())
    fill(actors, 200)
    assert len(set(counts)) == 1 and ("Shared" not in memory_of(buffer) or worker.num_fds() >= counts[0] + 4)


@pytest.mark.posix
@pytest.mark.slow
def test_a_forked_copy_reads_shared_frames_until_they_change(tmp_path):
    source = """
        import os, vecenv
        from tests.collection.policies import Indexed, Pictured
        actors = vecenv.Actors(Indexed, 1, seed=0, wrappers=[Pictured])
        actors.buffer = buffer = vecenv.ReplayBuffer(9, actors.single_observation_space, actors.single_action_space)
        actors.collect(steps=3)
        (read, go), (ready, done) = os.pipe(), os.pipe()
        if not os.fork():
            print(buffer.get([2]).obs["frame"][0, :3])
            os.write(done, b"x"), os.read(read, 1)
            try:
                buffer.get([2])
            except RuntimeError as error:
                print(error)
            os._exit(0)
        os.read(ready, 1), actors.collect(steps=30), os.write(go, b"x"), os.read(ready, os.close(done) or 1)
    """
    assert run_script(tmp_path, source).startswith("[0 0 2]\nthe buffer was added to after this process forked")


@pytest.mark.slow
def test_rollouts(actors_of):
    def policy(obs):
        return vecenv.Decision(obs["small"][:, 0] * 10 + obs["small"][:, 2], {"value": np.zeros(len(obs["small"]))})

    actors = actors_of(lambda actor: policy, wrappers=[Pictured])
    actors.buffer = buffer = vecenv.RolloutBuffer(actors.single_observation_space, actors.single_action_space)
    for _ in range(3):
        buffer.clear()
        actors.collect(steps=48)
        buffer.compute_advantages(lambda batch: np.zeros(len(batch)), gamma=1, gae_lambda=1)
        rows = true_rows(buffer)
        assert len(rows) == 48 and rows.advantage[rows.env_id == 0][0] == pytest.approx(6.03)


@pytest.mark.slow
def test_settings_reach_the_envs_in_the_background_too(actors_of):
    actors = actors_of()
    actors.set_reset_options([{"n": i} for i in range(4)])
    actors.collect(episodes=4)
    assert [resets[0] for resets in actors.get_attr("resets")] == [(i, {"n": i}) for i in range(4)]
    with actors.running():
        actors.set_reset_options({"n": 9})
        assert eventually(lambda: set(actors.call("run", lambda env: env.resets[-1][1]["n"])) == {9})
        with pytest.raises(AttributeError):
            actors.get_attr("nothing")


@pytest.mark.slow
def test_a_limiter_that_refuses_loses_nothing(actors_of):
    actors = actors_of()
    buffer, steps = fill(actors, limiter=vecenv.RateLimiter(1, min_size=8, tolerance=16, timeout=0)), 0
    for _ in range(10):
        with pytest.raises(vecenv.RateLimited):
            actors.collect(steps=100)
        assert len(buffer) > steps
        steps = len(buffer)
        while buffer.can_sample(4):
            buffer.sample(4)
    true_rows(buffer)


def test_chunks_grow_to_what_the_learners_batches_leave_room_for(actors_of):
    actors = actors_of(backend="dummy", num_workers=None)
    buffer = fill(actors, limiter=vecenv.RateLimiter(1))
    with actors.running():
        for _ in range(4):
            buffer.sample(200)
    assert actors.num_envs < buffer.core.gate.add_batch <= 200 / 2
    true_rows(buffer)


def test_a_limiter_does_not_hold_back_a_failure_that_has_come(actors_of):
    actors = actors_of(backend="dummy", num_workers=None)
    buffer = fill(actors, limiter=vecenv.RateLimiter(1, min_size=8, tolerance=32))
    actors.collect(steps=40)  # all that it admits. Env 3 is now at t = 4
    for name, value in {"culprit": 3, "phase": "step", "fault": "raise", "at": 5}.items():
        actors.set_attr(name, value)
    actors.start()
    with pytest.raises(ZeroDivisionError):
        eventually(lambda: actors.poll() is None)
    assert len(true_rows(buffer)) == 44


@pytest.mark.parametrize("amount", [{"steps": 400}, {"episodes": 100}])
@pytest.mark.parametrize("change", ["buffer", "reset"])
def test_steps_that_a_limiter_held_back_stay_with_their_buffer(actors_of, amount, change):
    class Counting(gym.Wrapper):
        taken = 0

        def step(self, action):
            self.taken += 1
            return self.env.step(action)

    actors = actors_of(backend="dummy", wrappers=[Counting])
    old = fill(actors, limiter=vecenv.RateLimiter(1, min_size=8, tolerance=16, timeout=0))
    with pytest.raises(vecenv.RateLimited):
        actors.collect(**amount)
    admitted = len(old)
    fill(actors) if change == "buffer" else actors.reset()
    taken = actors.get_attr("taken")
    assert np.bincount(true_rows(old).env_id).tolist() == list(taken) and actors.poll().steps == len(old) > admitted
    if change == "buffer" and "episodes" in amount:
        actors.collect(steps=4)
        assert not true_rows(actors.buffer).obs[:, 2].any()


@pytest.mark.parametrize("fault", ["idle", "restarted"])
@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.slow
def test_a_death_is_heard_of_while_the_limiter_holds(actors_of, backend, fault):
    if backend == "dummy":
        pytest.skip("it has no process to lose")
    actors = actors_of(backend=backend, max_restarts=int(fault == "restarted"))
    buffer, pid = fill(actors, limiter=vecenv.RateLimiter(1, min_size=8, tolerance=16)), actors.call("pid")[3]
    actors.start()
    assert eventually(lambda: len(buffer) > 16)
    time.sleep(0.2)
    os.kill(pid, KILL)
    if fault == "restarted":
        assert eventually(lambda: not alive(pid)) and actors.call("pid")[3] != pid
        actors.stop()
    else:
        with pytest.raises(vecenv.WorkerDied) as caught:
            eventually(lambda: actors.poll() is None)
        assert caught.value.env_ids == [2, 3]
    true_rows(buffer, gaps=True)


@pytest.mark.parametrize("backend", ["subproc", "dummy"])
@pytest.mark.slow
def test_actors_that_share_no_memory_fill_a_buffer_whose_frames_are_shared(actors_of, backend):
    first, second = actors_of(wrappers=[Pictured]), actors_of(wrappers=[Pictured], backend=backend)
    buffer = fill(first, 200)
    first.collect(steps=20)
    second.buffer = buffer
    for actors in (second, first, second):
        actors.collect(steps=20)
    assert len(true_rows(buffer, gaps=True)) == 80


@pytest.mark.slow
def test_a_buffer_is_loaded_while_two_fill_it(actors_of):
    first, second = actors_of(wrappers=[Pictured], num_workers=1), actors_of(wrappers=[Pictured], num_workers=1)
    second.buffer = buffer = fill(first, 100)
    state = buffer.state_dict()
    with first.running(), second.running():
        for pause in np.linspace(0, 0.01, 60):
            buffer.load_state_dict(state)
            time.sleep(pause)
        assert eventually(lambda: len(buffer) == 100)
    true_rows(buffer, gaps=True)


def test_an_assignment_that_the_workers_would_not_see_is_refused(actors_of):
    class Named(vecenv.Actors):
        pass

    actors = actors_of(backend="dummy")
    for name in ("policy", "make_policy", "envs", "num_envs", "seed", "single_action_space", "epsilon"):
        with pytest.raises(AttributeError, match=f"actors.{name} cannot be assigned.*set_weights"):
            setattr(actors, name, None)
    with Named("CartPole-v1", 1, backend="dummy") as named:
        named.name = "its own"
        with pytest.raises(AttributeError, match="actors.policy cannot"):
            named.policy = None


@pytest.mark.parametrize("each", [False, True])
def test_a_list_of_envs_is_reset_and_rendered_as_under_a_collector(actors_of, each):
    class Shown(gym.Wrapper):
        def render(self):
            return self.unwrapped.state.copy()

    envs, bounds = ["CartPole-v1", partial(gym.make, "CartPole-v1", max_episode_steps=3)], {"low": 0.01, "high": 0.02}
    actors = actors_of(None, envs, None, wrappers=[Shown])
    ours, pair = fill(actors), (actors.single_observation_space, actors.single_action_space)
    with vecenv.make(envs, backend="dummy", wrappers=[Shown], autoreset_mode="SameStep") as runner:
        collector = vecenv.Collector(runner, None, vecenv.ReplayBuffer(99, *pair), seed=0)
        for one in (actors, collector):
            one.collect(steps=4)
            one.reset(seed=7, options=[bounds, {"low": 0.03, "high": 0.04}] if each else bounds)
        assert_same(actors.render(), runner.render())
        assert len(actors.render([1])) == 1 and np.min(actors.render()) >= 0.01
        assert_same(*(sorted(one.collect(episodes=2).episode_lengths) for one in (actors, collector)))
    for env in range(2):
        a, b = (one.get(one.ids()[one.get(one.ids()).env_id == env], n_step=3) for one in (ours, collector.buffer))
        assert_same((a.obs, a.action, a.steps), (b.obs, b.action, b.steps))


def test_a_policy_in_place_of_make_policy_is_refused():
    with pytest.raises(TypeError, match="Marking is a policy itself"):
        vecenv.Actors(Indexed, 1, Marking(SimpleNamespace(index=0)))


def test_what_a_user_of_a_collector_would_try_is_told_the_way(actors_of):
    with pytest.raises(TypeError, match="ActorInfo") as caught:
        actors_of(lambda obs: obs[:, 0], backend="dummy")
    assert "lambda actor: policy" in "".join(traceback.format_exception(caught.value))
    for name in ("wait_num", "groups", "caller_steps"):
        with pytest.raises(TypeError, match=f"{name} cannot be used with Actors"):
            actors_of(backend="dummy", **{name: 2})


def test_the_envs_cannot_be_moved_behind_the_actors_backs(actors_of):
    buffer = fill(actors := actors_of(backend="dummy"))
    actors.collect(steps=4)
    for call, way in (actors.call, "reset"), (actors.get_attr, "reset"), (actors.call, "close"):
        with pytest.raises(ValueError, match=f"Use actors.{way}"):
            call(way)
    with pytest.raises(ValueError, match="Use actors.collect"):
        actors.call("step", 0)
    actors.collect(steps=4)
    assert len(true_rows(buffer)) == 8


def test_closed_actors_do_not_start(actors_of):
    actors = actors_of(backend="dummy", num_workers=None)
    actors.close()
    with pytest.raises(gym.error.ClosedEnvironmentError):
        actors.start()


@pytest.mark.slow
def test_refusals(actors_of):
    lock = threading.Lock()
    with pytest.raises(vecenv.EnvError, match="make_policy=.*cannot be pickled.*lock"):
        actors_of(lambda actor: lock)
    with pytest.raises(TypeError, match="make_policy must return a function.*got 3"):
        actors_of(lambda actor: 3, backend="dummy")
    with pytest.raises(TypeError, match="unknown option colour"):
        actors_of(colour=3)
    with pytest.raises(TypeError, match="load_state_dict"):
        actors_of(None, backend="dummy").set_weights({})
    actors = actors_of(backend="dummy")
    buffer, box = fill(actors), actors.single_observation_space
    actors.set_weights(weights_of(1))
    for weights, text in [
        (weights_of(2, 5), r"weights\['a'\] has shape \(5,\), but had shape \(1,\)"),
        ({"a": np.ones(1)}, r"weights\['b/0'\] is missing"),
        (weights_of(2) | {"c": 1}, r"weights\['c'\] is new"),
    ]:
        with pytest.raises(ValueError, match=text):
            actors.set_weights(weights)
    for pair, name in [((spaces.Box(0, 1, (4,)), spaces.Discrete(100)), "observation"), ((box, box), "action")]:
        with pytest.raises(vecenv.SpaceMismatch, match=f"the buffer's {name}_space is Box"):
            actors.buffer = vecenv.ReplayBuffer(9, *pair)
    with pytest.raises(TypeError, match=r"buffer must be.*got \[\]"):
        actors.buffer = []
    actors.collect(steps=4)
    assert (true_rows(buffer).extras["weights"] == 1).all()
    actors.close()
    for call in (partial(actors.collect, 1), partial(actors.set_weights, weights_of(1)), partial(actors.call, "pid")):
        with pytest.raises(gym.error.ClosedEnvironmentError):
            call()


# Failures

FAULTS = [("raise", ZeroDivisionError), ("segfault", vecenv.WorkerDied), ("hang", vecenv.EnvTimeout)]


def faulty(actors_of, where, fault, at=2, budget=None, **options):
    options |= {"env_timeout": 1} if fault == "hang" else {}
    if where == "policy":
        return actors_of(partial(Marking, fault=fault, at=at, budget=budget), **options)
    return actors_of(env_kwargs={"culprit": 3, "phase": where, "fault": fault, "at": at, "budget": budget}, **options)


@pytest.mark.parametrize(("where", "ids"), [("step", [3]), ("policy", [2, 3])])
@pytest.mark.parametrize(("fault", "kind"), FAULTS)
@pytest.mark.slow
def test_a_failure_is_named(actors_of, where, ids, fault, kind):
    actors = faulty(actors_of, where, fault)
    buffer = fill(actors)
    with pytest.raises(kind) as caught:
        actors.collect(steps=100)
    assert (caught.value.env_ids, caught.value.phase) == (ids, where) and "in strike" in printed(caught.value)
    assert actors.poll().steps == len(buffer) and (not len(buffer) or true_rows(buffer))
    with pytest.raises(vecenv.VecEnvError, match="failed earlier"):
        actors.collect(steps=1)


@pytest.mark.parametrize(("fault", "kind"), FAULTS[:2])
@pytest.mark.slow
def test_a_failure_in_make_policy_is_named(actors_of, fault, kind):
    with pytest.raises(kind) as caught:
        faulty(actors_of, "policy", fault, at=0, max_restarts=2)
    assert (caught.value.env_ids, caught.value.phase) == ([2, 3], "policy")


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.parametrize("where", ["step", "autoreset", "policy"])
@pytest.mark.parametrize("fault", ["raise", "sigkill", pytest.param("hang", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_restarts(actors_of, tmp_path, where, fault):
    for name in "ab":
        (tmp_path / name).touch()
    actors = faulty(actors_of, where, fault, at=3, budget=tmp_path, max_restarts=1)
    buffer = fill(actors)
    actors.set_weights(weights_of(5))
    with pytest.warns(RuntimeWarning, match=f"restarting env.*in {where}"):
        stats = actors.collect(steps=400)
    rows, alone = true_rows(buffer, gaps=True), where != "policy" and fault == "raise"
    assert stats.restarts == (2 if alone else 4) and stats.steps == len(rows) and (rows.extras["weights"] == 5).all()
    assert np.bincount(rows.env_id).min() == 100 and set(stats.episode_lengths) == {3, 4, 5, 6}
    if alone:
        assert rows.obs[rows.env_id == 2, 1:].tolist()[:100] == [[*divmod(n, 5)] for n in range(100)]
    (tmp_path / "c").touch()
    assert sorted(actors.collect(episodes=8).episode_lengths) == [3, 3, 4, 4, 5, 5, 6, 6]


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.slow
def test_restarts_run_out(actors_of):
    with pytest.raises(ZeroDivisionError) as caught:
        faulty(actors_of, "step", "raise", at=0, max_restarts=2).collect(steps=100)
    assert "max_restarts=2" in printed(caught.value)


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.slow
def test_killed_actors_leave_no_wrong_row_and_no_lost_slot(actors_of):
    actors = actors_of(wrappers=[Pictured], max_restarts=3)
    actors.set_attr("index", [0, 1, 2, 3])
    buffer = fill(actors, 400, frame_stack={"stack": 3})
    with actors.running():
        for turn in range(6):
            pid = actors.call("pid")[turn % 4]
            os.kill(pid, KILL)
            newest = lambda: buffer.get(buffer.ids()[-50:]).extras.get("pid", [])  # noqa: E731
            assert eventually(lambda: actors.call("pid")[turn % 4] in set(newest()) - {pid})  # noqa: B023
    actors.collect(steps=40)
    assert len(true_rows(buffer, gaps=True)) == 400
    actors.close()
    pool = buffer.core.store.pools[0]
    assert (pool.in_use() == pool.in_rows()).all() and len(pool.in_use()) < 900


@pytest.mark.slow
def test_a_slow_policy_does_not_trip_the_timeout(actors_of):
    def make_policy(actor):
        time.sleep(0.5)
        return lambda obs: time.sleep(0.01) or np.zeros(len(obs), int)

    assert actors_of(make_policy, env_timeout=0.2, num_workers=1).collect(steps=200).steps == 200


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.parametrize("backend", ["dummy", "shmem"])
@pytest.mark.slow
def test_ctrl_c_anywhere(actors_of, backend):
    actors = actors_of(backend=backend, wrappers=[Pictured], num_envs=2)
    actors.collect(steps=1)
    buffer = fill(actors, 16)
    for ctrl_c in each_interrupt(every=11 if backend == "dummy" else 3):
        with ctrl_c:
            actors.set_weights(weights_of(1))
            actors.collect(steps=2)
        assert actors.collect(steps=4).steps == 4
        true_rows(buffer, gaps=True)


@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.posix), KILL])
@pytest.mark.slow
def test_nothing_outlives_the_parent(tmp_path, number):
    source = """
        import time, vecenv
        actors = vecenv.Actors("CartPole-v1", 2, num_workers=2)
        actors.start()
        print("ready")
        time.sleep(60)
    """
    with start_script(tmp_path, source) as process:
        assert process.stdout.readline() == "ready\n"
        children = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        os.kill(process.pid, number)
        assert process.communicate(timeout=20)[1].count("Traceback") == (number == signal.SIGINT)
    assert len(children) == 2 + GUARDS and eventually(lambda: not any(map(alive, children)))


@pytest.mark.slow
def test_close_ends_a_background_that_hangs_and_frees_every_descriptor(actors_of):
    actors_of().close()
    before = open_files()
    actors = faulty(actors_of, "policy", "hang", at=5)
    actors.set_weights(weights_of(1))
    actors.start()
    actors.close(terminate=True)
    assert eventually(lambda: not any(thread.name == "vecenv-collector" for thread in threading.enumerate()))
    assert open_files() == before


def test_lists_in_extras_may_vary_between_chunks(actors_of):
    def policy(obs):
        return vecenv.Decision(obs[:, 2], {"path": [list(range(t + 1)) for t in obs[:, 2]]})

    actors = actors_of(lambda actor: policy, backend="dummy", num_envs=1)
    buffer = fill(actors)
    for _ in range(3):
        actors.collect(steps=1)
    assert [list(path) for path in buffer.get(buffer.ids()).extras["path"]] == [[0], [0, 1], [0, 1, 2]]


def test_returns_are_those_beneath_normalize_reward(actors_of):
    actors = actors_of(backend="dummy", wrappers=[gym.wrappers.NormalizeReward], num_envs=1)
    assert actors.collect(episodes=3).episode_returns == pytest.approx([6.03] * 3)


def test_random_actions_obey_a_mask_in_the_info(actors_of):
    actors = actors_of(None, "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3", backend="dummy")
    buffer = fill(actors)
    actors.collect(steps=400)
    assert buffer.get(buffer.ids()).reward.min() == -1  # an illegal move costs 10


def test_vector_rewards_legal_moves_and_a_warning_of_old_scales(actors_of):
    class Legal(spaces.Discrete):
        def sample(self):
            return self.env.t

    def make():
        env = gym.wrappers.TransformReward(Indexed(), lambda reward: np.array([reward, 1.0]))
        env.reward_space, env.action_space = spaces.Box(0, 99, (2,)), Legal(100)
        env.action_space.env, env.update_running_mean = env.unwrapped, True
        return env

    actors = actors_of(None, make, num_envs=1, backend="dummy")
    with pytest.raises(vecenv.SpaceMismatch, match="reward_space=actors.single_reward_space"):
        fill(actors)
    with pytest.warns(UserWarning, match="Normalizer"):
        buffer = fill(actors, reward_space=actors.single_reward_space)
    assert actors.collect(steps=3).episode_returns == pytest.approx(np.array([[6.03, 3]]))
    assert buffer.get(buffer.ids()).action.tolist() == [0, 1, 2] and actors.collect(1).episode_returns.shape == (0, 2)


@pytest.mark.parametrize("backend", ["shmem", "ray"])
def test_into_a_sharded_buffer(actors_of, cluster, backend):
    from vecenv.integrations.ray import ShardedReplay

    actors = actors_of(backend=backend, wrappers=[Pictured])
    pair, limiter = (actors.single_observation_space, actors.single_action_space), vecenv.RateLimiter(1, 40, timeout=20)
    with ShardedReplay(2, 10_000, *pair, compress=True, limiter=limiter, max_staleness=0, **STACKED) as buffer:
        actors.buffer = buffer
        actors.set_weights(weights_of(0))
        buffer.version = 1
        assert actors.collect(steps=20).steps == len(buffer) == 20 and buffer.stats().eligible == 0
        actors.set_weights(weights_of(1))
        with actors.running():
            assert all((buffer.sample(8).extras["weights"] == 1).all() for _ in range(10))
        assert 20 + actors.poll().steps == len(true_rows(buffer, gaps=True)) < 200
        actors.set_attr("fault", "raise"), actors.set_attr("culprit", 3), actors.set_attr("phase", "step")
        with pytest.raises(ZeroDivisionError), actors.running():
            for _ in range(100):
                buffer.sample(8)
