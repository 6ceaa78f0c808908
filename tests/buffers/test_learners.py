"""What learners read: fields, unrolls, strides, mixes, and batches that are drawn ahead."""

import pickle
import threading
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.support import eventually
from vecenv.buffers import Batch, Mix, Prioritized, RateLimiter, ReplayBuffer, RolloutBuffer

STEP = spaces.Box(0, 1e9, (3,), np.float32)  # env, its step count, and the step within its episode
OBS = spaces.Dict(at=STEP, cameras=spaces.Dict(left=spaces.Box(0, 255, (8,), np.uint8), right=spaces.Discrete(9)))
ACTION = spaces.Discrete(2)


class Source:
    """Env e has episodes of `5 + e` steps, and pays its step count. A wide state comes at each third step of them."""

    def __init__(self, buffer, envs=3):
        self.writer, self.envs = buffer.writer(), np.arange(envs)
        self.total, self.step = np.zeros(envs), np.zeros(envs)
        self.writer.start(self.obs())

    def obs(self, rows=slice(None)):
        at = np.stack([self.envs, self.total, self.step], 1).astype(np.float32)[rows]
        return {"at": at, "cameras": {"left": np.ones((len(at), 8), np.uint8), "right": np.zeros(len(at), int)}}

    def run(self, steps, **more):
        for _ in range(steps):
            extras = {"state": self.total[:, None].repeat(64, 1), "_state": self.step % 3 == 0, "n": self.total}
            self.total, self.step = self.total + 1, self.step + 1
            done = self.step == 5 + self.envs
            ends = done & (self.envs != 1), done & (self.envs == 1)
            self.writer.append(self.envs % 2, self.total, self.obs(), *ends, extras=extras, **more)
            self.step[done] = 0
            self.writer.start(self.obs(done), env_ids=self.envs[done])
        return self


def filled(steps=30, capacity=200, **options):
    buffer = ReplayBuffer(capacity, OBS, ACTION, seed=0, **options)
    Source(buffer).run(steps)
    return buffer


READS = {
    "get": lambda buffer, **named: buffer.get(buffer.ids()[::-1], n_step=2, **named),
    "sample": lambda buffer, **named: buffer.sample(9, n_step=3, **named),
    "sequences": lambda buffer, **named: buffer.sample_sequences(9, 4, burn_in=2, n_step=2, **named),
    "timesteps": lambda buffer, **named: buffer.sample_timesteps(9, 4, **named),
    "episodes": lambda buffer, **named: buffer.sample_episodes(2, **named)[1],
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_each_field_alone_is_that_of_the_whole_read(read):
    whole = read(filled())
    for name, value in whole.as_dict().items():
        part = read(filled(), fields=[name])
        np.testing.assert_equal(part.as_dict(), {name: value})
        assert len(part) == len(whole) and len(type(part).concatenate([part, part[:2]])) == len(whole) + 2
    part = read(filled(), fields=["obs/cameras/left", "obs/at", "extras/n"])
    np.testing.assert_equal(part.obs, {"at": whole.obs["at"], "cameras": {"left": whole.obs["cameras"]["left"]}})
    np.testing.assert_equal(part.extras, {key: whole.extras[key] for key in ("n", "_n")})


@pytest.mark.parametrize(
    "fields", ["reward", [], [1], ["rewards"], ["obs/cameras/up"], ["priority"], ["mask"], ["info/x"]]
)
def test_fields_that_a_read_lacks_are_refused(fields):
    with pytest.raises((TypeError, ValueError), match="fields"):
        filled().sample(1, fields=fields)


def test_extend_refuses_a_batch_of_only_some_fields():
    buffer = filled()
    with pytest.raises(ValueError, match="fields="):
        buffer.extend(buffer.get([0], fields=["obs", "reward"]))


def test_priorities_and_versions_are_those_that_rows_came_with():
    source = Source(buffer := ReplayBuffer(99, OBS, ACTION, sampler=Prioritized())).run(1, priority=[2, 3, 4])
    buffer.version = 7
    source.run(1)
    batch = buffer.get(buffer.ids(), fields=["priority", "version"])
    assert batch.priority.tolist() == [2, 3, 4, 4, 4, 4] and batch.version.tolist() == [0, 0, 0, 7, 7, 7]
    batch = buffer.sample_sequences(9, 3, fields=["priority", "step_id"])
    assert (batch.priority == np.array([2, 3, 4, 4, 4, 4, 0])[batch.step_id]).all()
    for other in (RolloutBuffer(OBS, ACTION), ReplayBuffer(9, OBS, ACTION)):
        with pytest.raises(ValueError, match="Prioritized"):
            Source(other).run(1, priority=1)
        assert not len(other)


def test_a_column_takes_about_its_own_size():
    buffer = ReplayBuffer(100_000, frame := spaces.Box(0, 255, (16,), np.uint8), ACTION)
    obs, flags = np.zeros((100_000, *frame.shape), np.uint8), np.zeros(100_000, bool)
    ids = buffer.extend(Batch(obs, flags.astype(int), np.arange(100_000.0), obs, flags, flags))
    tracemalloc.start()
    rewards = buffer.get(ids, fields=["reward"]).reward
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (rewards == ids).all() and peak < 2.5 * rewards.nbytes


def test_hindsight_gives_the_same_fields_when_only_some_are_read():
    goal = spaces.Box(0, 99, (1,), np.float32)
    space, steps = spaces.Dict(achieved_goal=goal, desired_goal=goal, x=goal), np.arange(21, dtype=np.float32)[:, None]
    obs, next_obs = (dict.fromkeys(space, steps[part]) for part in (slice(-1), slice(1, None)))
    hindsight = vecenv.Hindsight(lambda a, b, _: (a - b)[:, 0], lambda a, b, _: (a == b)[:, 0])

    def read(**named):
        buffer = ReplayBuffer(99, space, ACTION, seed=0)
        buffer.extend(Batch(obs, [0] * 20, np.zeros(20), next_obs, [False] * 20, [False] * 20))
        return buffer.sample(64, n_step=3, hindsight=hindsight, **named)

    whole, part = read(), read(fields=["reward", "next_obs/x"])
    np.testing.assert_equal(part.as_dict(), {"reward": whole.reward, "next_obs": {"x": whole.next_obs["x"]}})


@pytest.mark.parametrize("cross", [False, True])
def test_each_time_of_a_sequence_is_an_n_step_transition(cross):
    buffer = filled(capacity=50)
    batch = buffer.sample_sequences(40, 6, burn_in=3, n_step=3, gamma=0.5, cross_episodes=cross)
    real, expected = batch[batch.mask], buffer.get(batch.step_id[batch.mask], n_step=3, gamma=0.5)
    for name in ("obs", "reward", "next_obs", "terminated", "truncated", "discount", "steps"):
        np.testing.assert_equal(getattr(real, name), getattr(expected, name))
    assert not any(getattr(batch[~batch.mask], name).any() for name in ("reward", "discount", "steps"))


@pytest.mark.parametrize("options", [{}, {"sampler": Prioritized()}, {"max_uses": 999}])
@pytest.mark.parametrize("capacity", [2, 7, 40])
def test_a_stride_counts_from_each_episodes_start_though_that_has_left(options, capacity):
    source = Source(buffer := ReplayBuffer(capacity, OBS, ACTION, stride=3, **options))
    for steps in (17, 1, 1, 23, 2):
        source.run(steps)
        for each in (buffer, pickle.loads(pickle.dumps(buffer))):
            stored = each.get(each.ids())
            anchors = stored.obs["at"][:, 2] % 3 == 0
            assert (stored.extras["_state"] == anchors).all()
            assert (stored.extras["state"] == np.where(anchors, stored.obs["at"][:, 1], 0)[:, None]).all()
            drawn = set(each.sample_sequences(300, 2).id) if each.can_sample() else set()
            assert drawn == set(stored.id[anchors])


@pytest.mark.parametrize("stride", [1, 3])
def test_an_extra_takes_memory_only_on_the_rows_that_have_it(stride, tmp_path):
    buffer = filled(700, 900, stride=stride)
    buffer.save(tmp_path / "saved")
    for each in (buffer, ReplayBuffer.load(tmp_path / "saved")):
        assert each.nbytes - filled(0, 900, stride=stride).nbytes < 0.6 * 900 * 64 * 8  # 7 rows in 18 have it
        np.testing.assert_equal(each.get(each.ids()).extras, buffer.get(buffer.ids()).extras)
    ids, before = buffer.ids(), buffer.get(buffer.ids()).extras["state"]
    buffer.update_extras(ids[::2], {"state": np.full((450, 64), 0.5)})
    before[::2] = 0.5
    np.testing.assert_equal(buffer.get(ids).extras["state"], before)


def test_take_hands_over_each_step_once_across_episodes_and_cuts():
    source, seen = Source(rollout := RolloutBuffer(OBS, ACTION)), {0: [], 1: [], 2: []}
    for turn in range(30):
        rollout.version = turn
        source.run(4)
        if turn % 7 == 3:
            source.writer.start(source.obs([1]), env_ids=[1], mid_episode=[True])
        copy = RolloutBuffer(OBS, ACTION)
        copy.load_state_dict(rollout.state_dict())
        assert copy.ids().tolist() == rollout.ids().tolist() and copy.version == turn
        try:
            batch = rollout.take(2, 6)
        except vecenv.NotEnoughData:
            continue
        at = batch.obs["at"]
        assert batch.mask.all() and (batch.version == at[..., 1] // 4).all() and batch.id[0] < batch.id[1]
        assert (batch.first == (at[..., 2] == 0) | ((at[..., 0] == 1) & (at[..., 1] % 28 == 16))).all()
        assert (batch.next_obs["at"] == at + np.array([0, 1, 1])).all() and (
            (batch.discount == 0) == batch.terminated
        ).all()
        for unroll in at:
            seen[unroll[0, 0]] += unroll[:, 1].tolist()
        with pytest.raises(IndexError):
            rollout.get(batch.step_id[1])
    assert all(steps == list(range(len(steps))) for steps in seen.values())
    assert sum(map(len, seen.values())) == 360 - len(rollout) >= 348


def test_the_last_steps_of_a_paused_env_hold_no_memory_back():
    rollout = RolloutBuffer(OBS, ACTION)
    paused, running = Source(rollout, 2).run(3), Source(rollout, 1)
    for turn in range(200):
        running.run(4)
        assert rollout.take(1, 4).reward.tolist() == [list(range(4 * turn + 1, 4 * turn + 5))]
        assert len(rollout.core.store.rows) < 100
    paused.run(1)
    batch = rollout.take(2, 4)
    assert batch.obs["at"][..., 1].tolist() == batch.extras["n"].tolist() == [[0, 1, 2, 3]] * 2 and not len(rollout)


def test_minibatches_across_episodes_have_no_padding():
    Source(rollout := RolloutBuffer(OBS, ACTION)).run(16)
    rollout.update_extras(rollout.ids(), {"value": np.zeros(48)})
    rollout.compute_advantages(lambda batch: np.zeros(len(batch)))
    batch = Batch.concatenate(rollout.minibatches(3, 8, cross_episodes=True))
    assert sorted(batch.step_id.ravel()) == list(range(48)) and (batch.first == (batch.obs["at"][..., 2] == 0)).all()
    assert (np.diff(batch.reward) == 1).all()
    assert (batch.advantage.ravel() == rollout.get(batch.step_id.ravel(), fields=["advantage"]).advantage).all()


@pytest.mark.parametrize("kind", ["Collector", "Actors"])
def test_take_waits_for_a_background_holds_it_back_and_raises_its_failure(kind, tmp_path):
    env, failing = gym.make("CartPole-v1"), tmp_path / "fail"
    rollout = RolloutBuffer(env.observation_space, env.action_space)

    def policy(obs):
        return np.zeros(len(obs), int) if not failing.exists() else 1 / 0

    if kind == "Actors":
        source = vecenv.Actors("CartPole-v1", 4, lambda _: policy, rollout, backend="dummy")
    else:
        source = vecenv.Collector(vecenv.make("CartPole-v1", 4, backend="dummy"), policy, rollout)
    source.start()
    taken = [rollout.take(4, 10).step_id for _ in range(5)]
    assert eventually(lambda: len(rollout) >= 80)
    threading.Event().wait(0.1)
    held = len(rollout)
    threading.Event().wait(0.1)
    assert len(rollout) == held
    failing.touch()
    with pytest.raises(Exception, match="division by zero"):
        while True:
            taken.append(rollout.take(4, 10).step_id)
    ids = np.sort(np.concatenate([*taken, rollout.ids()], None))
    assert (ids == np.arange(len(ids))).all()
    if kind == "Actors":
        source.close()


def test_a_mix_keeps_its_shares_and_sends_priorities_home():
    online, offline = filled(sampler=Prioritized()), filled(60, sampler=Prioritized())
    mix = Mix([online, offline, filled(9)], [0.5, 0.4, 0.1])
    assert np.bincount(mix.sample(20).source).tolist() == [10, 8, 2]
    assert np.bincount(np.concatenate([mix.sample(3).source for _ in range(10)])).tolist() == [15, 12, 3]
    batch = mix.sample_sequences(20, 3)
    assert (mix.get(batch.step_id[batch.mask]).reward == batch.reward[batch.mask]).all()
    mix.update_priorities(batch.id, 100 * (batch.source + 1) + batch.reward[:, 0])
    for index, buffer in enumerate([online, offline]):
        rows = buffer.get(buffer.ids(), fields=["priority", "reward"])
        changed = rows[rows.priority != 1]
        assert len(changed) == len(set(batch.id[batch.source == index]))
        assert (changed.priority == 100 * (index + 1) + changed.reward).all()
    mix.update_extras(batch.step_id, {"n": -batch.reward})
    assert (mix.get(batch.id[:18]).extras["n"] == -batch.reward[:18, 0]).all()
    for one, other in ((online, mix), (mix, online)):
        with pytest.raises(IndexError):
            one.update_priorities(other.sample(4).id, 1)


def test_a_mix_counts_no_draw_that_failed_and_refuses_unlike_sources():
    full = filled(limiter=RateLimiter())
    with pytest.raises(vecenv.NotEnoughData):
        Mix([full, filled(0)]).sample(8)
    assert full.stats().sampled == full.core.gate.samples == 0 and len(Mix([full, filled(0)], [1, 0]).sample(8)) == 8
    for sources, shares in (([full, ReplayBuffer(9, STEP, ACTION)], None), ([full], [0]), ([full], [1, 1]), (full, 1)):
        with pytest.raises((TypeError, ValueError), match=r"sources|shares"):
            Mix(sources, shares)


def test_the_ids_of_a_hand_made_join_are_refused():
    one, other = filled(sampler=Prioritized()), filled(20)
    joined = Batch.concatenate([one.sample(8), other.sample(9)[1:]])
    with pytest.raises(ValueError, match="Mix"):
        one.update_priorities(joined.id[::-1].tolist(), 5)
    with pytest.raises(ValueError, match="Mix"):
        one.update_priorities(joined[5:11].id, 5)
    one.update_priorities(joined.id[:8], 5)
    one.update_priorities(joined.id[2:7], 5)
    one.update_priorities(Batch.concatenate([one.sample(8), one.sample(8)]).id, 5)


def test_a_key_that_one_source_lacks_is_masked_in_its_rows():
    has, lacks = filled(), filled()
    has.update_extras(has.ids(), {"h": np.ones(90)})
    batch = Mix([lacks, has]).sample_sequences(4, 3, padding="none", fields=["extras/h", "source"])
    assert batch.extras["_h"].tolist() == [[False] * 3] * 2 + [[True] * 3] * 2 and batch.source.tolist() == [0, 0, 1, 1]


def test_batches_spend_no_row_that_they_do_not_deliver():
    batches = Mix([buffer := filled(max_uses=1)]).batches(10)
    next(batches)
    assert not drawing() and buffer.stats().eligible == 80


def drawing():
    return [thread for thread in threading.enumerate() if thread.name.startswith("vecenv-batches")]


@pytest.mark.parametrize("mixed", [False, True])
def test_batches_are_the_plain_draws_and_only_those_delivered_count(mixed):
    buffer, twin = filled(limiter=RateLimiter()), filled()
    batches = (Mix([buffer]) if mixed else buffer).batches(4, 3, n_step=2, prefetch=3)
    for _ in range(5):
        np.testing.assert_equal(next(batches).reward, twin.sample_sequences(4, 3, n_step=2).reward)
    assert eventually(lambda: buffer.stats().sampled == 8 * 12)
    del batches
    assert not drawing() and buffer.stats().sampled == buffer.core.gate.samples == 5 * 12


def test_batches_wait_and_fail_as_a_plain_draw_does():
    source = Source(buffer := ReplayBuffer(99, OBS, ACTION, limiter=RateLimiter(1, 3, 6, timeout=0.05))).run(1)
    batches = buffer.batches(6)
    next(batches)
    threading.Event().wait(0.1)  # longer than the timeout, which does not run while nobody asks
    source.run(2)
    next(batches)
    with pytest.raises(vecenv.RateLimited):
        next(batches)
    with pytest.raises(TypeError, match="colour"):
        next(buffer.batches(4, colour=1))
    assert not drawing() and buffer.core.gate.samples == 12


@pytest.mark.slow
def test_batches_become_tensors_on_a_device():
    torch = pytest.importorskip("torch")
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        batches, twin = filled().batches(4, 3, timesteps=True, device=device, fields=["obs/at"]), filled()
        for batch in [next(batches) for _ in range(9)]:
            assert batch.obs["at"].device.type == device
            np.testing.assert_equal(batch.obs["at"].cpu().numpy(), twin.sample_timesteps(4, 3).obs["at"])
        batches.close()
