"""`sb3.VecEnv`, with SB3's own `DummyVecEnv` as the oracle."""

import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from tests.envs import Counter, one_faulty
from tests.integrations.envs import Tagged, tagged
from tests.runner.test_rewards import Vectored
from tests.support import assert_same
from vecenv.integrations.sb3 import VecEnv

pytestmark = pytest.mark.usefixtures("one_torch_thread")


def play(envs, steps=14):
    envs.seed(3)
    results = [envs.reset(), list(envs.reset_infos)]
    for t in range(steps):
        results += [envs.step((np.arange(envs.num_envs) + t) % 4), list(envs.reset_infos)]
    return results


@pytest.mark.parametrize(("backend", "kind"), [("dummy", "box"), ("subproc", "box"), ("shmem", "dict")])
def test_results_and_infos_are_those_of_dummy_vec_env(backend, kind, closing):
    ours = closing(VecEnv(tagged(kind=kind), backend=backend, num_workers=2))
    assert_same(play(ours), play(DummyVecEnv(tagged(kind=kind))))


@pytest.mark.parametrize("kind", ["box", "image"])
def test_under_frame_stack_and_normalize(kind, closing):
    def wrapped(envs):
        return VecNormalize(VecFrameStack(envs, 3), norm_obs=kind == "box")

    assert_same(
        play(closing(wrapped(VecEnv(tagged(kind=kind), backend="dummy")))),
        play(wrapped(DummyVecEnv(tagged(kind=kind)))),
    )


def test_terminal_observation_survives_an_env_that_reuses_its_array():
    envs = VecEnv([lambda: Counter(5, length=1)], backend="dummy")
    envs.reset()
    obs, _, _, (info,) = envs.step(np.array([0]))
    assert (obs.tolist(), info["terminal_observation"].tolist()) == ([[5, 1, 0]], [5, 0, 1])
    assert (info["t"], envs.reset_infos[0]["t"], info["TimeLimit.truncated"]) == (1, 0, True)


@pytest.mark.parametrize("options", [{"level": 1}, [{"level": 1}, {}, {"level": 3}, {"level": 1}]])
def test_seeds_and_options_reach_only_the_next_reset(options):
    def given(envs):
        envs.reset()
        envs.step_async(np.array([envs.action_space.sample()] * 4))  # which the reset drops
        envs.seed(7)
        envs.set_options(options)
        if isinstance(envs, DummyVecEnv):
            envs.step_wait()  # it steps only when waited for
        return [(envs.reset(), list(envs.reset_infos), envs.get_attr("given")) for _ in range(2)]

    assert_same(given(VecEnv(tagged(kind="dict"), backend="dummy")), given(DummyVecEnv(tagged(kind="dict"))))


def test_attributes_and_methods(closing):
    envs = closing(VecEnv([lambda i=i: gym.wrappers.TimeLimit(Tagged(i), 9) for i in range(3)]))
    assert envs.get_attr("index", [2, 0]) == [2, 0] and envs.get_attr("index", -1) == [2]
    assert envs.env_method("scaled", 10, offset=1, indices=np.array([1, 2])) == [11, 21]
    assert envs.get_attr("scaled", 1)[0](5) == 5  # the method, not its result
    envs.set_attr("level", [1, 2, 3], indices=[0, 1])
    assert envs.get_attr("level") == [[1, 2, 3], [1, 2, 3], 0]
    assert [env.level for env in envs.get_attr("unwrapped")] == [0, 0, 0]
    assert envs.env_is_wrapped(gym.wrappers.TimeLimit) == [True] * 3
    assert envs.env_is_wrapped(gym.wrappers.ClipAction, 0) == [False]
    assert envs.has_attr("index") and not envs.has_attr("missing")
    with pytest.raises(AttributeError, match="missing"):
        envs.get_attr("missing")
    with pytest.raises(ValueError, match="indices must be from -3 to 2, got 3"):
        envs.get_attr("index", 3)
    assert [image[0, 0, 0] for image in envs.get_images()] == [0, 1, 2]
    assert envs.render().shape == (4, 4, 3) and envs.metadata == Tagged.metadata


def test_workers_do_not_import_torch_for_the_adapter(closing):
    envs = closing(VecEnv([Counter]))
    envs.set_attr("level", envs.env_is_wrapped(gym.Wrapper) + envs.get_attr("index"))
    assert envs.env_method("run", lambda env: "torch" in sys.modules) == [False]


@pytest.mark.slow
def test_a_restart_is_a_truncation_and_keeps_set_attributes(closing, tmp_path):
    (tmp_path / "once").touch()
    factories = one_faulty(1, 2, length=9, phase="step", fault="sigkill", at=1, budget=tmp_path)
    envs = closing(VecEnv(factories, num_workers=2, max_restarts=1))
    envs.set_attr("level", 4)
    envs.reset()
    envs.step(np.zeros(2, int))
    with pytest.warns(RuntimeWarning, match="restarting env 1"):
        _, _, dones, infos = envs.step(np.zeros(2, int))
    assert dones.tolist() == [False, True] and infos[1]["TimeLimit.truncated"] and infos[1]["restarted"]
    assert infos[1]["terminal_observation"].tolist() == [1, 0, 1] and envs.get_attr("level") == [4, 4]


def test_info_keys_drop_what_cannot_be_sent_but_not_the_monitors_episode():
    class Locked(Tagged):
        def step(self, action):
            *result, info = super().step(action)
            return *result, info | {"lock": threading.Lock()}

    envs = VecEnv([lambda: Monitor(Locked(length=1))], backend="dummy", info_keys=["t"])
    envs.reset()
    assert set(envs.step(np.array([0]))[3][0]) == {"t", "episode", "TimeLimit.truncated", "terminal_observation"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"autoreset_mode": "NextStep"}, TypeError, "autoreset_mode='NextStep' cannot be set"),
        ({"backend": "threads"}, ValueError, "backend must be one of"),
        ({"workers": 2}, TypeError, "unknown option workers=2"),
        ({"start_method": "fork", "context": "spawn"}, ValueError, "not both"),
        ({"start_method": "clone"}, ValueError, "got 'clone'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        VecEnv(tagged(), **options)


OFF_POLICY = {"learning_starts": 40, "batch_size": 16, "buffer_size": 500}


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "options"),
    [
        (PPO, "CartPole-v1", {"n_steps": 32, "n_epochs": 2}, {}),
        (PPO, lambda: Tagged(1, 5, "dict"), {"n_steps": 32, "n_epochs": 2}, {"start_method": "fork"}),
        (DQN, "CartPole-v1", OFF_POLICY, {"start_method": "fork", "backend": "subproc"}),
        (SAC, lambda: Tagged(1, 5, continuous=True), OFF_POLICY | {"train_freq": 4}, {"start_method": "fork"}),
    ],
    ids=["ppo", "ppo-dict", "dqn", "sac"],
)
@pytest.mark.slow
def test_training_ends_with_the_same_weights_and_logs(algorithm, env, settings, options, closing, tmp_path):
    def trained(kind, folder, **options):
        envs = make_vec_env(env, 4, seed=1, monitor_dir=str(folder), vec_env_cls=kind, vec_env_kwargs=options)
        policy = "MultiInputPolicy" if isinstance(envs.observation_space, gym.spaces.Dict) else "MlpPolicy"
        model = algorithm(policy, closing(VecNormalize(envs, norm_obs=policy == "MlpPolicy")), seed=1, **settings)
        before = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()
        after = torch.nn.utils.parameters_to_vector(model.learn(256).policy.parameters()).detach()
        assert not torch.equal(before, after)
        episodes = [(info["r"], info["l"]) for info in model.ep_info_buffer]
        scores = evaluate_policy(model, model.get_env(), 6, return_episode_rewards=True)
        logged = sorted(map(tuple, load_results(str(folder))[["r", "l"]].to_numpy().tolist()))
        assert episodes and len(logged) >= len(episodes) + 6
        return after.numpy(), episodes, scores, logged

    assert_same(trained(VecEnv, tmp_path / "ours", **options), trained(DummyVecEnv, tmp_path / "theirs"))


def test_vector_rewards_are_refused():
    with pytest.raises(TypeError, match=r"one number.*reward_space has shape \(2, 3\).*LinearReward"):
        VecEnv([lambda: Vectored(0)], backend="dummy")
