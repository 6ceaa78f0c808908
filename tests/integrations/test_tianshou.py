"""`tianshou.VectorEnv`, with Tianshou's own `DummyVectorEnv` as the oracle."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

from tests.envs import Sampler
from tests.integrations.envs import Gated, Tagged, plain, tagged
from tests.runner.test_rewards import Vectored
from tests.support import assert_same

pytest.importorskip("tianshou")

from tianshou.algorithm.algorithm_base import Policy
from tianshou.data import AsyncCollector, Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, VectorEnvNormObs

from vecenv.integrations.tianshou import VectorEnv

pytestmark = pytest.mark.filterwarnings("ignore:Using async setting", "ignore:n_step=", "ignore:n_episode=")


class ByStep(Policy):
    """Acts on the step number that it sees, so each stored action names its observation."""

    def __init__(self):
        super().__init__(action_space=spaces.Discrete(4))

    def forward(self, batch, state=None, **kwargs):
        where = batch.obs["where"] if isinstance(batch.obs, Batch) else batch.obs
        # AsyncCollector fails on a policy that returns no state, whatever the envs.
        return Batch(act=np.abs(where[:, 2]).astype(int) % 4, state=np.zeros((len(where), 1)))


@pytest.mark.parametrize("backend", ["dummy", "shmem"])
def test_results_and_infos_are_those_of_dummy_vector_env(backend, closing):
    def play(envs):
        results = [envs.seed(3), envs.reset(seed=5, options={"a": 1}), envs.get_env_attr("given")]
        for t in range(14):
            ids = [None, [3, 1], np.array([2]), [0, 1, 2, 3]][t % 4]
            results.append(step := envs.step(np.arange(4 if ids is None else len(ids)), ids))
            if ended := [info["env_id"] for info in step[4][step[2] | step[3]]]:
                results.append(envs.reset(env_id=ended))
            for info in step[4]:
                info["env_id"] = int(info["env_id"])
        return results

    ours = closing(VectorEnv(tagged(), backend=backend, num_workers=2))
    assert_same(play(ours), play(DummyVectorEnv(tagged())))


@pytest.mark.parametrize(("kind", "wrap"), [("box", None), ("dict", None), ("box", VectorEnvNormObs)])
@pytest.mark.slow  # Tianshou compiles its buffer
def test_collector_stores_what_it_does_on_dummy_vector_env(kind, wrap, closing):
    def collected(envs):
        collector = Collector(ByStep(), wrap(envs) if wrap else envs, VectorReplayBuffer(400, 4))
        envs.seed(2)
        collector.reset()
        amounts = [{"n_step": 20}, {"n_episode": 7}, {"n_step": 12, "random": True}, {"n_episode": 2}]
        returns = [collector.collect(**amount).returns for amount in amounts]
        stored = collector.buffer[collector.buffer.sample_indices(0)]
        stored.info = Batch(t=stored.info.t, env_id=stored.info.env_id)
        return returns, stored.to_dict()

    assert_same(
        collected(closing(VectorEnv(plain(kind=kind), backend="dummy"))), collected(DummyVectorEnv(plain(kind=kind)))
    )


@pytest.mark.parametrize("options", [{"wait_num": 2}, {"timeout": 1e-4}, {"wait_num": 3, "timeout": 0.01}], ids=str)
@pytest.mark.slow
def test_async_collector_stores_each_envs_steps_in_order(options, closing):
    collector = AsyncCollector(ByStep(), closing(VectorEnv(plain(), **options)), VectorReplayBuffer(4000, 4))
    for _ in range(2):  # the second reset meets steps in flight
        collector.reset()
        by_steps, by_episodes = collector.collect(n_step=60), collector.collect(n_episode=9)
        assert by_steps.n_collected_steps >= 60 and by_episodes.n_collected_episodes >= 9
        assert len(collector.buffer) == by_steps.n_collected_steps + by_episodes.n_collected_steps
        for i, own in enumerate(collector.buffer.buffers):
            stored, t = own[np.arange(len(own))], np.arange(len(own))
            if len(own):
                expected = np.stack([np.full_like(t, i), stored.obs[0, 1] + t // (3 + i), t % (3 + i)], axis=1)
                assert (stored.obs == expected).all() and (stored.obs_next == expected + np.array([0, 0, 1])).all()
                assert (stored.act == t % (3 + i) % 4).all() and (stored.rew == t % (3 + i) + 1 + stored.act / 8).all()
                assert ((stored.truncated if i % 2 else stored.terminated) == (t % (3 + i) == 2 + i)).all()


@pytest.mark.parametrize("options", [{"wait_num": 3}, {"timeout": 0.01}], ids=str)
@pytest.mark.slow
def test_a_stuck_env_holds_up_no_other(options, closing, tmp_path):
    (gate := tmp_path / "gate").touch()
    envs = closing(VectorEnv([partial(Gated, gate, 0), *tagged()[1:]], **options))
    envs.reset()
    seen = [info["env_id"] for info in envs.step(np.zeros(4, int))[4]]
    while len(seen) < 3:
        seen += [info["env_id"] for info in envs.step(None)[4]]
    assert sorted(seen) == envs.ready_id == [1, 2, 3] and envs.waiting_id == [0]
    with pytest.raises(AlreadyPendingCallError, match="env 0"):
        envs.step([0], 0)
    gate.unlink()
    assert envs.step(None)[0].tolist() == [[0, 0, 1]] and envs.waiting_id == []
    with pytest.raises(NoAsyncCallError):
        envs.step(None)


def test_attributes(closing):
    envs = closing(VectorEnv(tagged(2)))
    assert len(envs) == 2 and not envs.is_async
    assert envs.observation_space == [Tagged().observation_space] * 2 and envs.metadata == [Tagged.metadata] * 2
    envs.set_env_attr("level", [5, 6], 1)
    assert envs.get_env_attr("level") == [0, [5, 6]]
    assert [image[0, 0, 0] for image in envs.render()] == [0, 1]
    with pytest.raises(AttributeError, match="get_env_attr"):
        _ = envs.level
    envs.close()
    assert envs.is_closed


def test_dict_actions_as_a_batch_or_as_dicts():
    envs = VectorEnv([partial(Sampler, spaces.Dict(a=spaces.Discrete(9)))] * 2, backend="dummy")
    for action in (Batch(a=torch.tensor([1, 2])), np.array([{"a": 3}, {"a": 4}])):
        envs.reset()
        envs.step(action)
    assert envs.get_env_attr("actions") == [[{"a": 1}, {"a": 3}], [{"a": 2}, {"a": 4}]]


@pytest.mark.parametrize(
    ("factories", "options", "error", "message"),
    [
        (tagged(), {"wait_num": 5}, ValueError, "wait_num must be from 1 to 4, got 5"),
        (tagged(), {"timeout": 0}, ValueError, "timeout must be above 0"),
        (tagged(), {"autoreset_mode": "SameStep"}, TypeError, "autoreset_mode"),
        ([], {}, ValueError, "env_fns is empty"),
        ([partial(Sampler, spaces.Tuple([spaces.Discrete(2)]))], {}, TypeError, "Tuple observation space"),
    ],
)
def test_bad_arguments(factories, options, error, message):
    with pytest.raises(error, match=message):
        VectorEnv(factories, backend="dummy", **options)


def test_vector_rewards_reach_tianshous_buffer():
    envs, buffer = VectorEnv([partial(Vectored, i) for i in range(2)], backend="dummy"), VectorReplayBuffer(20, 2)
    collector = Collector(ByStep(), envs, buffer)
    collector.reset()
    collector.collect(n_step=8, random=True)
    rows = buffer.sample(0)[0]
    assert rows.rew.shape == (8, 2, 3) and (rows.rew[:, 0] == rows.obs_next).all()
