"""What would disturb another collector, or give two seeds one run, is refused before any step."""

import warnings

import gymnasium as gym
import pytest

import vecenv
from tests.collection.support import buffer_for


def test_envs_that_are_stepped_in_the_background_are_refused():
    with vecenv.make("CartPole-v1", 2, backend="dummy") as envs:
        trainer = vecenv.Collector(gym.wrappers.vector.ClipReward(envs, 0, 1), None, buffer_for(envs))
        other = vecenv.Collector(envs)
        with trainer.running():  # which would raise the trainer's failure
            for call in (lambda: vecenv.evaluate(envs, None, [0]), lambda: other.collect(9), other.reset, other.start):
                with pytest.raises(RuntimeError, match="another Collector steps these envs"):
                    call()
        assert len(vecenv.evaluate(envs, None, [0])) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("batch_size", [2, 4])
def test_an_envpool_takes_only_its_own_seed(batch_size):
    pool = pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=4, batch_size=batch_size, seed=3)
    for call in (lambda: vecenv.Collector(pool, seed=4), lambda: vecenv.Collector(pool).reset(seed=4)):
        with pytest.raises(ValueError, match="seed=4 cannot reach.*made with, 3"):
            call()
    collector = vecenv.Collector(pool, seed=3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert collector.collect(steps=8).steps >= 8


@pytest.mark.slow
def test_running_actors_are_refused_before_they_lose_a_step():
    with vecenv.Actors("CartPole-v1", 2, None, num_workers=1) as actors:
        actors.buffer = buffer = vecenv.ReplayBuffer(10**6, actors.single_observation_space, actors.single_action_space)
        with actors.running():
            for _ in range(5):
                with pytest.raises(RuntimeError, match="runs in the background"):
                    vecenv.evaluate(actors, [0])
        assert actors.poll().steps == len(buffer)
