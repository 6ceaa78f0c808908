"""What `make` takes for its envs, and how many."""

import itertools
import tracemalloc
from functools import partial

import gymnasium as gym
import pytest

import vecenv
from tests.envs import Counter, counters


@pytest.mark.parametrize("backend", ["dummy", "shmem"])
def test_a_list_has_a_factory_for_each_env(backend):
    wrappers = iter([partial(gym.wrappers.TimeLimit, max_episode_steps=1)])
    with vecenv.make(counters([9, 9, 9]), backend=backend, wrappers=wrappers) as envs:
        assert envs.reset()[0][:, 0].tolist() == [0, 1, 2]
        assert envs.step([0, 0, 0])[3].tolist() == [True] * 3


def test_a_list_may_mix_ids_specs_and_factories():
    sources = ["CartPole-v1", gym.spec("CartPole-v1"), partial(gym.make, "CartPole-v1")]
    with vecenv.make(sources, 3, backend="dummy", env_kwargs={"max_episode_steps": 7}) as envs:
        assert [spec.max_episode_steps for spec in envs.get_attr("spec")] == [7] * 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(([],), "empty list"), (([Counter] * 2, 3), "num_envs=3.*list of 2"), (([Counter, 5],), "got 5")],
)
def test_a_wrong_list_is_refused(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        vecenv.make(*arguments)


@pytest.mark.parametrize("make", [vecenv.make, vecenv.Actors])
@pytest.mark.parametrize("count", [10**7, 10**30])
def test_an_absurd_number_of_envs_is_refused_before_any_list_is_built(make, count):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"num_envs must be at most .* got {count}"):
            make(Counter, count)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_endless_factories_are_refused():
    with pytest.raises(ValueError, match="num_envs must be at most"):
        vecenv.DummyVectorEnv(itertools.repeat(Counter))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_mo_gymnasiums_vector_wrappers_find_the_reward_space():
    import mo_gymnasium
    from mo_gymnasium.wrappers.vector import MORecordEpisodeStatistics

    with vecenv.make(partial(mo_gymnasium.make, "deep-sea-treasure-v0"), 2, backend="dummy") as envs:
        recorded = MORecordEpisodeStatistics(envs)
        recorded.reset(seed=0)
        _, reward, terminated, _, info = recorded.step([1, 1])
    assert terminated.all() and reward.shape == (2, 2) and info["episode"]["r"] == pytest.approx(reward)
