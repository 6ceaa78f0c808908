"""`sb3.ReplayBuffer`, with SB3's own buffers as the oracle."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformObservation
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import vecenv
from tests.integrations.envs import tagged
from vecenv.integrations.sb3 import ReplayBuffer

pytestmark = pytest.mark.usefixtures("one_torch_thread")


def model_on(envs, ours=True, size=48, learning_starts=10**6, **options):
    algorithm = DQN if isinstance(envs.action_space, spaces.Discrete) else SAC
    policy = "MultiInputPolicy" if isinstance(envs.observation_space, spaces.Dict) else "MlpPolicy"
    choice = {"replay_buffer_class": ReplayBuffer if ours else None, "replay_buffer_kwargs": options}
    settings = {"buffer_size": size, "learning_starts": learning_starts, "batch_size": 8, "train_freq": 1, "seed": 0}
    return algorithm(policy, envs, **choice, **settings, policy_kwargs={"net_arch": [8]})


def rows(samples):
    """Every distinct transition, with each field's dtype and shape."""
    tensors = []
    for field in samples:
        tensors += [field[key] for key in sorted(field)] if isinstance(field, dict) else [field] * (field is not None)
    return {tuple((t.dtype, t[i].shape, t[i].numpy().tobytes()) for t in tensors) for i in range(len(samples.rewards))}


def everything(model):
    return rows(model.replay_buffer.sample(1200, model.get_vec_normalize_env()))


@pytest.mark.filterwarnings("error:frame_stack")
@pytest.mark.parametrize(
    ("env", "wrap", "options"),
    [
        ({}, None, {}),
        ({"continuous": True}, None, {}),
        ({"kind": "discrete"}, None, {}),
        ({"kind": "dict"}, None, {}),
        ({"kind": "dict"}, lambda envs: VecNormalize(envs, norm_obs_keys=["where"]), {}),
        ({"continuous": True}, VecNormalize, {}),
        ({}, lambda envs: VecFrameStack(envs, 3), {"frame_stack": 3}),
        ({"kind": "image"}, lambda envs: VecFrameStack(envs, 2), {"frame_stack": 2, "compress": True}),
        ({}, None, {"handle_timeout_termination": False}),
    ],
)
def test_samples_are_those_of_sb3s_buffer_after_it_wraps(env, wrap, options):
    def filled(ours, **options):
        envs = DummyVecEnv(tagged(**env))
        return model_on(wrap(envs) if wrap else envs, ours, **options).learn(116)

    ours = filled(True, **options)
    theirs = filled(False, **{key: value for key, value in options.items() if key == "handle_timeout_termination"})
    assert everything(ours) == everything(theirs)
    for name in ("pos", "full", "buffer_size"):
        assert getattr(ours.replay_buffer, name) == getattr(theirs.replay_buffer, name)


def test_truncation_bootstraps_from_the_final_observation():
    batch = model_on(DummyVecEnv(tagged())).learn(48).replay_buffer.sample(500)
    env, _, step = batch.next_observations.T
    assert torch.equal(batch.next_observations, batch.observations + torch.tensor([0, 0, 1]))
    assert torch.equal(batch.dones[:, 0] == 1, (step == 3 + env) & (env % 2 == 0))
    assert ((step == 3 + env) & (env % 2 == 1)).any()


def test_n_step_samples_are_those_of_sb3s_buffer():
    def table(ours):
        model = model_on(DummyVecEnv(tagged()), size=400, n_steps=3, gamma=0.5)
        if not ours:
            shape = (400, model.observation_space, model.action_space, "cpu", 4)
            model.replay_buffer = buffers.NStepReplayBuffer(*shape, n_steps=3, gamma=0.5)
        batch = model.learn(60).replay_buffer.sample(1500)
        # After termination one discount is 0, and the other is multiplied by 0.
        return rows(batch._replace(discounts=batch.discounts * (1 - batch.dones)))

    assert table(True) == table(False)


def test_frames_are_stored_once():
    envs = VecFrameStack(DummyVecEnv(tagged(1, kind="image")), 4)
    plain, stacked = (model_on(envs, size=400, **options).replay_buffer.nbytes for options in ({}, {"frame_stack": 4}))
    frame = 36 * 36 * 3
    assert plain < 400 * 4 * frame * 1.2 and stacked < 400 * frame * 1.2


@pytest.mark.filterwarnings("error:.*axis")
@pytest.mark.parametrize("shape", [(64, 3), (1, 64, 3)])
def test_what_is_no_image_is_stacked_on_the_last_axis(shape):
    def depth_map(make):
        space = spaces.Box(0, 999, shape)
        return TransformObservation(make(), lambda obs: np.broadcast_to(np.float32(obs), shape), space)

    def filled(ours, **options):
        envs = VecFrameStack(DummyVecEnv([partial(depth_map, make) for make in tagged()]), 4)
        return model_on(envs, ours, **options).learn(116)

    stacked = filled(True, frame_stack=4, stack_axis=-1)
    assert everything(stacked) == everything(filled(False))
    assert stacked.replay_buffer.nbytes < filled(True).replay_buffer.nbytes / 2


@pytest.mark.parametrize("continuous", [False, True], ids=["dqn", "sac"])
def test_training_repeats_and_survives_save_and_load(continuous, tmp_path):
    def envs():
        return VecFrameStack(DummyVecEnv(tagged(continuous=continuous)), 2)

    model, twin = (model_on(envs(), size=400, learning_starts=20, frame_stack=2).learn(60) for _ in range(2))
    assert model._n_updates and all(map(torch.equal, model.policy.parameters(), twin.policy.parameters()))
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    loaded = type(model).load(tmp_path / "model", envs())
    assert isinstance(loaded.replay_buffer, ReplayBuffer) and loaded.replay_buffer.size() == 0
    loaded.load_replay_buffer(tmp_path / "replay")
    assert rows(loaded.replay_buffer.sample(5)) == rows(model.replay_buffer.sample(5))
    before = everything(model)
    assert everything(loaded.learn(40, reset_num_timesteps=False)) > before and loaded.replay_buffer.size() == 25
    loaded.replay_buffer.reset()
    with pytest.raises(vecenv.NotEnoughData):
        loaded.replay_buffer.sample(1)


def test_sac_trains_on_an_integer_box():
    def rounded(make):
        return TransformAction(env := make(), np.float32, spaces.Box(-4, 4, env.action_space.shape, np.int64))

    envs = DummyVecEnv([partial(rounded, make) for make in tagged(continuous=True)])
    model = model_on(envs, learning_starts=20).learn(40)
    actions = model.replay_buffer.sample(200).actions
    assert model._n_updates and actions.abs().max() <= 1 and len(actions.unique()) > 3  # not cut to -1, 0 and 1


def test_a_loaded_buffer_names_its_number_of_envs(tmp_path):
    model_on(DummyVecEnv(tagged(4))).learn(8).save_replay_buffer(tmp_path / "replay")
    model = model_on(DummyVecEnv(tagged(2)))
    model.load_replay_buffer(tmp_path / "replay")
    with pytest.raises(ValueError, match="n_envs=4, but got a step of 2 envs"):
        model.learn(2)
    assert model.replay_buffer.size() == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sampler": vecenv.Prioritized()}, ValueError, "sampler=.* neither updates priorities"),
        ({"limiter": vecenv.RateLimiter()}, ValueError, "limiter=.* one thread"),
        ({"max_uses": 2}, ValueError, "max_uses=2"),
        ({"max_staleness": 2}, ValueError, "max_staleness=2"),
        ({"optimize_memory_usage": True}, ValueError, "stored once"),
        ({"n_steps": 3}, ValueError, "n_steps=3 needs the model's gamma"),
        ({"frame_stack": 2}, ValueError, "frame_stack=2 needs 2 frames"),
        ({"n_step": 3}, TypeError, "unknown option n_step=3 .* n_steps"),
    ],
)
def test_refused_options(options, error, message):
    with pytest.raises(error, match=message):
        ReplayBuffer(10, spaces.Box(0, 1, (3,)), spaces.Discrete(2), **options)


@pytest.mark.parametrize("discrete", [False, True])
def test_hindsight_in_place_of_her(tmp_path, discrete):
    env, goal = BitFlippingEnv(4, discrete_obs_space=discrete), spaces.Box(0, 1, (4,))
    kwargs = {"hindsight": vecenv.Hindsight(lambda *goals: env.compute_reward(*goals), ratio=1)}
    options = {"replay_buffer_class": ReplayBuffer, "learning_starts": 2, "buffer_size": 99, "seed": 0}
    model = DQN("MultiInputPolicy", env, replay_buffer_kwargs=kwargs, **options).learn(40)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    batch = model.replay_buffer.sample(200)
    reached = (batch.next_observations["achieved_goal"] == batch.observations["desired_goal"]).all(dim=1)
    assert batch.rewards[:, 0].tolist() == (reached.float() - 1).tolist() and reached.sum() > 70
    with pytest.raises(ValueError, match="hindsight cannot be used with a frame_stack of 'achieved_goal'"):
        ReplayBuffer(9, spaces.Dict(achieved_goal=goal, desired_goal=goal), goal, frame_stack=2, **kwargs)


@pytest.mark.parametrize(("options", "share"), [({}, 1), ({"copy_info_dict": True}, 1), ({"copy_info_dict": False}, 0)])
def test_hindsight_gets_each_steps_info(options, share):
    def reward(achieved, desired, infos):
        return [-info.get("penalty", [0])[0] for info in infos]

    goal = spaces.Box(0, 99, (1,))
    space, hindsight = spaces.Dict(achieved_goal=goal, desired_goal=goal), vecenv.Hindsight(reward, ratio=1)
    buffer, penalty = ReplayBuffer(99, space, goal, hindsight=hindsight, **options), np.zeros(1)
    for t in range(9):
        obs, next_obs = (dict.fromkeys(space, np.full((1, 1), now, np.float32)) for now in (t, t + 1))
        penalty[0] = t  # an env may reuse its arrays
        buffer.add(obs, next_obs, np.zeros((1, 1)), np.zeros(1), np.zeros(1), [{"penalty": penalty} if t % 2 else {}])
    batch = pickle.loads(pickle.dumps(buffer)).sample(50)
    t = batch.observations["achieved_goal"]
    assert torch.equal(batch.rewards, -t * (t % 2) * share)
