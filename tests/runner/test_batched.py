"""Native batches in workers, against the same libraries stepped by hand."""

import functools
import os

import gymnasium as gym
import numpy as np
import psutil
import pytest

import vecenv
from tests.runner.batches import Counters
from tests.support import every_backend
from vecenv import Batched


def pool_of(ids, name="CartPole-v1"):
    import envpool

    return envpool.make_gymnasium(name, num_envs=len(ids), seed=ids.start, max_episode_steps=12)


def atari(ids, **options):
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("breakout", len(ids), **options)


def counters(**options):
    return Batched(functools.partial(Counters, **options))


def play(envs, actions, **reset):
    return [envs.reset(**reset)[:1], *(envs.step(one)[:4] for one in actions)]


def assert_same(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        for a, b in zip(own, other, strict=True):
            np.testing.assert_array_equal(a, b)


def episodes(envs, steps, **reset):
    """Each env's real steps, under actions that depend only on how many it has taken."""
    obs, info = envs.reset(**reset)
    n, same_step = envs.num_envs, envs.metadata["autoreset_mode"].value == "SameStep"
    taken, ended = [[] for _ in range(n)], np.zeros(n, bool)
    while min(map(len, taken)) < steps:
        after, reward, terminated, truncated, info = envs.step(np.array([len(own) % 2 for own in taken]))
        done = terminated | truncated
        for i in np.flatnonzero(~ended):
            last = info["final_obs"][i] if same_step and done[i] else after[i]
            taken[i].append((obs[i].tobytes(), reward[i], terminated[i], truncated[i], last.tobytes()))
        obs, ended = after, done & (not same_step)
    return [own[:steps] for own in taken]


@pytest.mark.slow
def test_a_jax_batch_gets_and_gives_its_own_arrays():
    jax = pytest.importorskip("jax")

    class OnJax(gym.vector.VectorWrapper):
        def reset(self, **arguments):
            return jax.numpy.asarray(self.env.reset(**arguments)[0]), {}

        def step(self, actions):
            assert isinstance(actions, jax.Array)
            return *map(jax.numpy.asarray, self.env.step(np.asarray(actions))[:4]), {"a": actions}

    actions = np.arange(21).reshape(7, 3)
    with vecenv.make(Batched(lambda ids: OnJax(Counters(ids))), 3, backend="dummy") as envs:
        assert_same(play(envs, actions), play(Counters(range(3)), actions))
        assert type(envs.step(actions[0])[4]["a"]) is np.ndarray


def test_a_vector_entry_point_gives_its_own_results():
    name, actions = "CartPole-v1", np.random.default_rng(0).integers(2, size=(40, 2000))
    with vecenv.make(Batched(name), 2000, backend="dummy") as envs:
        assert_same(play(envs, actions, seed=3), play(gym.make_vec(name, 2000), actions, seed=3))


@every_backend
def test_each_worker_holds_a_batch_seeded_from_its_first_env(backend):
    actions = np.random.default_rng(0).integers(2, size=(40, 5))
    with vecenv.make(
        Batched("CartPole-v1"), 5, backend=backend, num_workers=2, env_kwargs={"max_episode_steps": 9}
    ) as envs:
        ours = play(envs, actions, seed=3)
    for rows in [slice(0, 5)] if backend == "dummy" else [slice(0, 3), slice(3, 5)]:
        own = gym.make_vec("CartPole-v1", rows.stop - rows.start, max_episode_steps=9)
        assert_same([[x[rows] for x in one] for one in ours], play(own, actions[:, rows], seed=3 + rows.start))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_envpool_split_over_workers_is_the_whole_pool_and_takes_seeds(mode):
    pytest.importorskip("envpool")
    with vecenv.make(Batched(pool_of), 5, num_workers=2, autoreset_mode=mode) as envs:
        assert episodes(envs, 30) == episodes(pool_of(range(5)), 30)
        assert episodes(envs, 30, seed=7) == episodes(pool_of(range(7, 12)), 30)
        assert episodes(envs, 30, seed=0) == episodes(pool_of(range(5)), 30)
        assert envs.reset()[1]["env_id"].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="seed=ids.start"):
        vecenv.make(Batched(lambda ids: pool_of(range(len(ids)))), 4, num_workers=2)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ale_split_over_workers_is_the_whole_batch_on_one_thread_each(mode):
    pytest.importorskip("ale_py")
    limit = {"max_num_frames_per_episode": 80}
    before = set(psutil.Process().children(recursive=True))
    with vecenv.make(Batched(atari), 6, num_workers=2, autoreset_mode=mode, env_kwargs=limit) as envs:
        assert episodes(envs, 30, seed=5) == episodes(atari(range(6), **limit), 30, seed=5)
        workers = set(psutil.Process().children(recursive=True)) - before
        threads = max(worker.num_threads() for worker in workers)
    with vecenv.make(Batched(atari), 6, num_workers=2, worker_threads=2) as envs:
        workers = set(psutil.Process().children(recursive=True)) - before
        assert max(worker.num_threads() for worker in workers) >= threads + (os.cpu_count() > 1)  # ALE's own cap


def test_cartpoles_can_be_reset_in_the_same_step():
    with vecenv.make(Batched("CartPole-v1"), 4, backend="dummy", autoreset_mode="SameStep") as envs:
        one = gym.make("CartPole-v1").unwrapped
        for steps in episodes(envs, 120, seed=0):
            assert any(step[2] for step in steps)
            for t, (obs, reward, terminated, _, after) in enumerate(steps):
                one.reset()
                one.state = np.frombuffer(obs, np.float32).astype(float)
                np.testing.assert_allclose(one.step(t % 2)[0], np.frombuffer(after, np.float32), atol=1e-5)
                assert reward == 1 and (terminated or t == 119 or steps[t + 1][0] == after)


@pytest.mark.parametrize(
    ("own", "asked"),
    [("NextStep", None), ("SameStep", None), ("Disabled", None), ("NextStep", "SameStep"), ("SameStep", "SameStep")],
)
def test_a_collector_stores_exact_rows_and_infos_in_every_mode(own, asked):
    options = {"autoreset_mode": asked} if asked else {}
    with vecenv.make(counters(mode=own), 4, backend="dummy", **options) as envs:
        buffer = vecenv.ReplayBuffer(200, envs.single_observation_space, envs.single_action_space, info_keys=["t"])
        stats = vecenv.Collector(envs, lambda obs: obs[:, 2] + 1, buffer).collect(steps=60)
    rows = buffer.get(buffer.ids())
    np.testing.assert_array_equal(rows.next_obs - rows.obs, [[0, 0, 1]] * len(rows.obs))
    np.testing.assert_array_equal(rows.reward, rows.obs[:, 2] + 1)
    np.testing.assert_array_equal(rows.terminated, rows.next_obs[:, 2] == 2 + rows.obs[:, 0] % 3)
    np.testing.assert_array_equal(rows.next_info["t"], rows.next_obs[:, 2])
    assert [info["t"] for info in stats.final_infos] == list(stats.episode_lengths)


def test_infos_are_joined_with_their_masks_and_sifted():
    with vecenv.make(counters(), 5, num_workers=2) as envs:
        envs.reset()
        info = envs.step(np.zeros(5, int))[4]
    assert info["t"].tolist() == [1] * 5 and info["_t"].all() and info["name"].tolist() == ["counters"] * 5
    assert info["odd"]["id"][info["_odd"]].tolist() == [1, 3]
    with vecenv.make(counters(), 2, backend="dummy", info_keys=["odd"]) as envs:
        assert set(envs.reset()[1]) == {"odd", "_odd"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error"), [("raise", ZeroDivisionError), ("exit", vecenv.WorkerDied), ("hang", vecenv.EnvTimeout)]
)
def test_a_failure_names_the_batch(fault, error):
    with vecenv.make(counters(fault=fault), 4, num_workers=2, env_timeout=3 if fault == "hang" else None) as envs:
        envs.reset()
        with pytest.raises(error) as caught:
            envs.step(np.array([0, 0, 0, 99]))
    assert (caught.value.env_ids, caught.value.phase) == ([2, 3], "step")


@pytest.mark.parametrize(
    ("fault", "mode"),
    [("raise", "NextStep"), ("raise", "SameStep"), pytest.param("exit", "NextStep", marks=pytest.mark.slow)],
)
def test_a_restart_rebuilds_the_batch_and_stores_no_false_row(fault, mode):
    calls = iter(range(1000))
    where = {"backend": "dummy"} if fault == "raise" else {"num_workers": 2}
    with vecenv.make(counters(fault=fault, mode=mode), 4, max_restarts=1, **where) as envs:
        envs.set_attr("bonus", 10)
        buffer = vecenv.ReplayBuffer(200, envs.single_observation_space, envs.single_action_space)
        collector = vecenv.Collector(envs, lambda obs: np.where(obs[:, 0] == 2, 99 * (next(calls) == 3), 0), buffer)
        with pytest.warns(RuntimeWarning, match="restarting envs .*2, 3"):
            stats = collector.collect(steps=60)
    rows = buffer.get(buffer.ids())
    np.testing.assert_array_equal(rows.next_obs - rows.obs, [[0, 0, 1]] * len(rows.obs))
    assert set(rows.reward) == {10} and not rows.truncated.any() and stats.restarts
    assert sorted(stats.episode_lengths) == sorted(rows.next_obs[rows.terminated, 2])


@pytest.mark.parametrize(
    ("env", "options", "text"),
    [
        (Batched("CartPole-v1"), {"resumable": True}, "resumable=True"),
        (Batched("CartPole-v1"), {"autoreset_mode": "Disabled"}, "Disabled"),
        (Batched("CartPole-v1"), {"threaded": True}, "threaded=True"),
        (Batched("CartPole-v1"), {"wrappers": [gym.Wrapper]}, "wrappers"),
        (Batched("Pendulum-v1"), {}, "vector.entry.point"),
        ([Batched("CartPole-v1"), "CartPole-v1"], {}, "one of a list"),
        (counters(mode="SameStep"), {"autoreset_mode": "NextStep"}, "whose own is 'SameStep'"),
        (counters(mode=None), {}, "declares no autoreset mode"),
        (Batched(lambda ids: Counters(range(3))), {}, r"len\(ids\)"),
        (Batched(lambda ids: gym.make("CartPole-v1")), {}, "VectorEnv"),
        (lambda: Counters(range(3)), {}, "Batched"),
    ],
)
def test_what_a_batch_cannot_be_is_refused_by_name(env, options, text):
    with pytest.raises((TypeError, ValueError, gym.error.Error), match=text):
        vecenv.make(env, 2, backend="dummy", **options)


def test_a_subset_is_refused_and_harms_nothing():
    with vecenv.make(counters(), 3, backend="dummy") as envs:
        envs.reset()
        for call in (
            lambda: envs.step([0], env_ids=[1]),
            lambda: envs.send([0, 0, 0]),
            lambda: envs.reset(env_ids=[1]),
            lambda: envs.reset(options={"reset_mask": np.array([True, False, False])}),
            lambda: envs.reset(options=[{"a": 1}, None, None]),
            lambda: envs.set_attr("bonus", [1, 2, 3]),
            lambda: envs.call_at([0], "reset"),
        ):
            with pytest.raises(ValueError, match="[Bb]atch"):
                call()
        assert envs.get_attr("bonus") == (0, 0, 0)
        assert envs.step([0, 0, 0])[0][:, 1:].tolist() == [[1, 1]] * 3


def test_a_batch_that_ignores_reset_masks_is_found_out():
    envs = vecenv.make(counters(masks=False), 3, backend="dummy", autoreset_mode="SameStep")
    with envs, pytest.raises(ValueError, match="ignores options"):
        play(envs, np.zeros((2, 3), int))


def test_a_state_says_that_a_batch_starts_afresh():
    with vecenv.make(Batched("CartPole-v1"), 3, backend="dummy") as envs:
        first, _ = envs.reset(seed=0)
        with pytest.warns(UserWarning, match="native batch"):
            state = envs.state_dict()
        obs, info = envs.load_state_dict(state)
        assert not info["resumed"].any() and obs.all() and not (obs == first).any()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"life_loss_info": True}, {"episodic_life": True}])
def test_lost_lives_give_the_rows_of_a_collector_over_ale_itself(options):
    pytest.importorskip("ale_py")
    stored = []
    for envs in (atari(range(2), **options), vecenv.make(Batched(atari), 2, backend="dummy", env_kwargs=options)):
        buffer = vecenv.ReplayBuffer(700, envs.single_observation_space, envs.single_action_space, frame_stack=4)
        vecenv.Collector(envs, lambda obs: np.ones(len(obs), int), buffer, seed=0).collect(steps=600)
        rows = buffer.get(buffer.ids())
        stored.append((rows.obs, rows.next_obs, rows.terminated))
        assert rows.terminated.sum() > 10
    assert_same(stored[:1], stored[1:])


def test_returns_are_true_under_normalised_rewards():
    def normalised(ids):
        return gym.vector.SyncVectorEnv([lambda: gym.wrappers.NormalizeReward(gym.make("CartPole-v1"))] * len(ids))

    for factory in (normalised, lambda ids: gym.wrappers.vector.NormalizeReward(gym.make_vec("CartPole-v1", len(ids)))):
        with vecenv.make(Batched(factory), 2, backend="dummy") as envs:
            stats = vecenv.Collector(envs, seed=0).collect(episodes=4)
        assert stats.episode_returns.tolist() == stats.episode_lengths.tolist()


@pytest.mark.slow
def test_sb3_gets_a_batch_with_its_last_observations_and_infos():
    from vecenv.integrations import sb3

    envs = sb3.VecEnv(counters(), num_envs=3, backend="dummy")
    envs.reset()
    envs.step(np.zeros(3, int))
    obs, _, dones, infos = envs.step(np.zeros(3, int))
    assert dones.tolist() == [True, False, False] and obs.tolist() == [[0, 2, 0], [1, 1, 2], [2, 1, 2]]
    assert infos[0]["terminal_observation"].tolist() == [0, 1, 2] and [info["t"] for info in infos] == [2, 2, 2]
    assert envs.reset_infos[0]["t"] == 0
    envs.close()
    from stable_baselines3 import A2C

    envs = sb3.VecEnv(Batched("CartPole-v1"), num_envs=4, backend="dummy")
    assert A2C("MlpPolicy", envs, seed=0).learn(200).num_timesteps == 200
    envs.close()


def test_the_command_line_names_a_batch(tmp_path):
    from vecenv.cli.targets import Target

    (tmp_path / "own_batch.py").write_text("import vecenv\npoles = vecenv.Batched('CartPole-v1')")
    for name in ("batched:CartPole-v1", "batched:tests.runner.batches:Counters", str(tmp_path / "own_batch.py")):
        with vecenv.make(Target(name).factory(), 2, backend="dummy") as envs:
            assert envs.batched and Target(name).is_batched and len(envs.reset()[0]) == 2
    assert not Target("CartPole-v1").is_batched


def test_a_wrappers_summary_of_an_episode_is_in_its_last_info():
    def recorded(ids):
        return gym.wrappers.vector.RecordEpisodeStatistics(Counters(ids, mode="SameStep"))

    with vecenv.make(Batched(recorded), 3, backend="dummy") as envs:
        stats = vecenv.Collector(envs).collect(episodes=3)
    assert [(info["t"], info["episode"]["l"]) for info in stats.final_infos] == [(2, 2), (3, 3), (4, 4)]
