"""ShardedReplay on a real Ray cluster of several nodes. The oracle is what each row's own numbers say it must be."""

import contextlib
import gc
import json
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
import zipfile
from collections import defaultdict
from functools import partial

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from scipy import stats as scipy_stats

import vecenv
from tests.envs import Counter, Sampler, counters
from tests.interrupts import each_interrupt
from tests.ray_cluster import add_node, running_cluster
from tests.support import ROOT, alive, assert_same, eventually

ray = pytest.importorskip("ray")

from vecenv.integrations.ray import ShardedReplay, ShardLost  # noqa: E402
from vecenv.integrations.ray.fleet import Fleet  # noqa: E402
from vecenv.integrations.ray.senders import IN_FLIGHT, Sender  # noqa: E402

pytestmark = pytest.mark.xdist_group("ray")

SPACES = Counter().observation_space, Counter().action_space
SAMPLE = ROOT / "tests/data/sharded-v1/replay.ckpt"


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_health_check_period_ms", "700")  # so that a removed node is declared dead sooner
        with running_cluster(head_cpus=2) as cluster:
            add_node(cluster, resources={"far": 10})
            yield cluster


@pytest.fixture(scope="module")
def spare(cluster):
    """Shards that one test hands to the next, since each takes a second to start. They are on both nodes."""
    fleet = Fleet.start(3, None, 60)
    yield fleet
    fleet.close()


def renew(shard, index, count):
    shard.close()
    shard.__init__(index, count)


@pytest.fixture
def sharded(spare):
    """Makes a buffer on the spare shards, of which a test has one set. With `own`, it starts shards as users do."""
    made = []

    def borrow(count, actor_options, timeout):
        fleet = Fleet(spare.actors[:count], timeout)
        fleet.names, fleet.close = spare.names[:count], lambda: setattr(fleet, "closed_here", True)
        ray.get([actor.__ray_call__.remote(renew, i, count) for i, actor in enumerate(fleet.actors)])
        return fleet

    def make(num_shards=2, capacity=10_000, spaces=SPACES, own=False, **options):
        with pytest.MonkeyPatch.context() as patch:
            if not own:
                patch.setattr(Fleet, "start", borrow)
            made.append(ShardedReplay(num_shards, capacity, *spaces, **options))
        return made[-1]

    yield make
    for buffer in made:
        buffer.close()


def length_of(env):
    return 3 + 7 * (env % 4)


def act(obs):
    return vecenv.Decision(obs.sum(axis=1) % 100, {"seen": obs[:, 2] * 0.5})


def collector_of(buffer, envs):
    factories = [partial(Counter, env, length_of(env)) for env in envs]
    return vecenv.Collector(vecenv.DummyVectorEnv(factories), act, buffer)


def steps_of(env, episodes, length):
    """Whole episodes as `Counter` would make them."""
    obs = np.array([[env, episode, t] for episode in episodes for t in range(length)])
    action, done = obs.sum(axis=1) % 100, obs[:, 2] == length - 1
    reward, next_obs = obs[:, 2] + 1 + action / 100, obs + np.array([0, 0, 1])
    return vecenv.Batch(obs, action, reward, next_obs, done & (env % 2 == 0), done & (env % 2 == 1))


def check_every_row(buffer, n_step=4, gamma=0.5):
    """Each row is right and stored once, and its window runs as far as its shard has the steps that follow."""
    batch = buffer.get(buffer.ids(), n_step=n_step, gamma=gamma)
    shard_of = dict(zip(map(tuple, batch.obs.tolist()), (batch.id % buffer.num_shards).tolist(), strict=True))
    assert len(shard_of) == len(batch)
    for row, ((env, episode, t), shard) in enumerate(shard_of.items()):
        taken = 1
        while taken < n_step and shard_of.get((env, episode, t + taken)) == shard:
            taken += 1
        done = t + taken == length_of(env)
        rewards = [t + i + 1 + (env + episode + t + i) % 100 / 100 for i in range(taken)]
        assert (batch.steps[row], batch.action[row]) == (taken, (env + episode + t) % 100)
        assert batch.next_obs[row].tolist() == [env, episode, t + taken]
        assert abs(batch.reward[row] - sum(reward * gamma**i for i, reward in enumerate(rewards))) < 1e-4
        assert (batch.terminated[row], batch.truncated[row]) == (done and env % 2 == 0, done and env % 2 == 1)
        assert batch.discount[row] == (0 if batch.terminated[row] else gamma**taken)
    assert len(set(zip(batch.obs[:, 0], batch.env_id, strict=True))) == len(set(batch.env_id))
    return batch


def by_stream(buffer, **options):
    """All rows in an order that does not depend on the kind of buffer, by the count in `extras`."""
    ids = buffer.ids()
    batch = buffer.get(ids[buffer.get(ids).extras["count"].argsort()], **options)
    return {name: value for name, value in vars(batch).items() if name != "id"}


def whole_episodes(buffer):
    """Those that the shards take for whole."""
    by_shard = buffer.map_shards(lambda shard: list(shard.core.whole_episodes()))
    return [episode for episodes in by_shard.values() for episode in episodes]


def open_streams(shard):
    return sum(len(streams.open_ids()) for streams in shard.core.store.sources)


def counting(policy):
    total = [0]

    def decide(obs, context):
        total[0] += len(context.env_ids)
        return vecenv.Decision(policy(len(context.env_ids)), {"count": total[0] - np.arange(len(context.env_ids))})

    return decide


@pytest.fixture
def chunks(monkeypatch):
    """Every chunk that this process sends. They are only watched."""
    seen, call = [], Fleet.call

    def watch(self, index, method, *args):
        if method == "store":
            seen.append(args[1])
        return call(self, index, method, *args)

    monkeypatch.setattr(Fleet, "call", watch)
    return seen


class Actor:
    def __init__(self, buffer, envs):
        self.buffer, self.collector = buffer, collector_of(buffer, envs)

    def collect(self, steps):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            steps = self.collector.collect(steps=steps).steps
        return steps, [str(each.message) for each in caught if each.category is ShardLost]

    def extend(self, batch):
        return self.buffer.extend(batch)

    def pid(self):
        return os.getpid()

    def first_shards(self, pickled, count):
        return [int(pickle.loads(pickled).sample(1).id[0] % 2) for _ in range(count)]


def far_actor(buffer, envs):
    return ray.remote(Actor).options(num_cpus=0, resources={"far": 1}).remote(buffer, envs)


def test_collectors_on_other_nodes_fill_it_exactly(sharded):
    buffer = sharded(3, chunk_size=5, info_keys=["t"], seed=0)
    actors, local = [far_actor(buffer, range(4)), far_actor(buffer, range(4, 8))], collector_of(buffer, range(8, 12))
    total = 0
    for _ in range(3):
        calls = [actor.collect.remote(101) for actor in actors]
        total += local.collect(steps=101).steps + sum(steps for steps, _ in ray.get(calls))
        assert len(buffer) == total  # part-filled chunks too
    batch = check_every_row(buffer)
    assert len(set(batch.env_id)) == 12 and set(batch.env_id % 2**32) == {0, 1, 2, 3}
    assert_same([batch.info["t"], batch.next_info["t"]], [batch.obs[:, 2], batch.next_obs[:, 2]])
    assert_same(batch.extras["seen"], batch.obs[:, 2] * 0.5)
    # No episode is split, so no window stops at the border of a chunk or a call.
    episodes = set(zip(batch.obs[:, 0], batch.obs[:, 1], strict=True))
    assert len(set(zip(batch.obs[:, 0], batch.obs[:, 1], batch.id % 3, strict=True))) == len(episodes)
    assert len(set(buffer.map_shards(lambda _: ray.get_runtime_context().get_node_id()).values())) == 2

    drawn = buffer.sample(50_000, n_step=4, gamma=0.5)
    assert_same(vars(drawn), vars(buffer.get(drawn.id, n_step=4, gamma=0.5)))
    assert scipy_stats.chisquare(np.bincount(batch.id.searchsorted(drawn.id), minlength=total)).pvalue > 1e-4
    for result in (drawn, buffer.sample(1), buffer.get(batch.id[:1]), buffer.map_shards(lambda b: b.sample(9))[0]):
        assert all(array.flags.writeable for array in (result.obs, result.reward, result.id, result.info["t"]))
    sequences = buffer.sample_sequences(40, 5, burn_in=2)
    assert_same(sequences.obs[sequences.mask], buffer.get(sequences.step_id[sequences.mask]).obs)
    assert (sequences.step_id[:, 2] == sequences.id).all() and (sequences.step_id[~sequences.mask] == -1).all()

    # The same env ids through `extend`, from three senders.
    ray.get([actor.extend.remote(steps_of(env, [0], 3)) for actor, env in zip(actors, (20, 24), strict=True)])
    buffer.extend(steps_of(28, [0], 3))
    assert len(set(check_every_row(buffer).env_id)) == 15
    pickled = ray.cloudpickle.dumps(buffer)
    assert len(set(ray.get(actors[0].first_shards.remote(pickled, 30)))) == 2


@pytest.mark.parametrize("road", ["writer", "extend"])
def test_each_frame_travels_once(sharded, chunks, road):
    def stacked(make):
        return FrameStackObservation(TransformObservation(make(), np.copy, None), 4)  # a Counter reuses its array

    factories = [partial(stacked, make) for make in counters([2, 9, 50], width=600)]
    buffers = []
    for kind in (sharded, lambda spaces, chunk_size, **options: vecenv.ReplayBuffer(1000, *spaces, **options)):
        envs = vecenv.DummyVectorEnv(factories)
        buffers.append(kind(spaces=(envs.single_observation_space, SPACES[1]), frame_stack=4, chunk_size=7))
        if road == "writer" or len(buffers) == 2:
            collector = vecenv.Collector(envs, counting(np.arange), buffers[-1], pass_context=True)
            for _ in range(4):
                collector.collect(steps=50)
    ours, plain = buffers
    if road == "extend":
        given = np.concatenate([ours.extend(plain.get(ids)) for ids in np.array_split(plain.ids(), 6)])
        assert_same(ours.get(given).obs, plain.get(plain.ids()).obs)
    assert_same(by_stream(ours, n_step=3), by_stream(plain, n_step=3))
    sent = [frame.tobytes() for chunk in chunks for frame in chunk.frames[0]]
    assert len(chunks) > 20 and len(sent) == len(set(sent))
    assert sum(len(pickle.dumps(chunk)) for chunk in chunks) < 1.1 * 4800 * len(sent)


def test_any_space_arrives_as_in_one_buffer(sharded):
    space = spaces.Dict(
        text=spaces.Text(5), pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,), np.float16)])
    )
    ours, plain = sharded(spaces=(space, space), chunk_size=4), vecenv.ReplayBuffer(1000, space, space)
    for buffer in (ours, plain):
        envs = vecenv.DummyVectorEnv([lambda: Sampler(space)] * 3, autoreset_mode="SameStep")
        envs.action_space.seed(0)
        policy = counting(lambda _, envs=envs: envs.action_space.sample())
        vecenv.Collector(envs, policy, buffer, seed=1, pass_context=True).collect(steps=90)
    assert_same(by_stream(ours, n_step=2), by_stream(plain, n_step=2))


def test_cuts_hold_where_the_bytes_follow_on(sharded):
    """Every observation is the same, so only the writer's word tells the segments apart."""
    ours = sharded(1, chunk_size=6)
    plain, zero = vecenv.ReplayBuffer(1000, *SPACES), np.zeros((1, 3), np.int64)
    for buffer in (plain, ours):
        writer, rng, is_open = buffer.writer(), np.random.default_rng(0), defaultdict(bool)
        for count in range(300):
            env, done = int(rng.integers(3)), rng.random() < 0.1
            if rng.random() < 0.1:
                writer.cut([env])
                is_open[env] = False
            if not is_open[env] or rng.random() < 0.1:
                writer.start(zero, env_ids=[env], mid_episode=[rng.random() < 0.3])
            writer.append([1], [count], zero, [done], [False], env_ids=[env], extras={"count": [count]})
            is_open[env] = not done
    writer.close()
    assert_same(by_stream(ours, n_step=5), by_stream(plain, n_step=5))
    assert_same([each.reward for each in whole_episodes(ours)], [each.reward for each in plain.core.whole_episodes()])
    assert ours.map_shards(open_streams) == {0: 0}

    writer.start(zero)
    writer.append([1], [0], zero, [False], [False])
    with pytest.warns(RuntimeWarning, match="dropped with 1 steps unsent"):
        del writer


def test_draws_and_weights_follow_the_priorities_of_the_whole(sharded):
    buffer = sharded(3, sampler=vecenv.Prioritized(alpha=0.5, beta=0.5, anneal_steps=10, eps=0), seed=1)
    with pytest.raises(vecenv.NotEnoughData, match="empty"):
        buffer.sample(1)
    assert not buffer.can_sample()
    ids = np.concatenate([buffer.extend(steps_of(env, [0], size), 1) for env, size in enumerate((5, 10, 25))])
    priorities = np.random.default_rng(0).uniform(1, 2, 40) * np.array([400.0, 1, 16])[ids % 3]
    buffer.update_priorities(ids, priorities)
    chance, row_of = priorities**0.5 / (priorities**0.5).sum(), {i: row for row, i in enumerate(ids.tolist())}
    counts = np.zeros(40)
    for call in range(30):
        batch = buffer.sample(2 if call % 2 else 218)
        rows = [row_of[i] for i in batch.id.tolist()]
        np.add.at(counts, rows, 1)
        np.testing.assert_allclose(batch.weight, (chance.min() / chance[rows]) ** min(0.5 + call / 20, 1), rtol=1e-5)
    assert scipy_stats.chisquare(counts, chance * counts.sum()).pvalue > 1e-4

    # New rows get the largest priority of any shard.
    new = buffer.extend(steps_of(0, range(1, 4), 1))
    batch = buffer.sample(3000)
    assert set(new % 3) == {0, 1, 2} and set(new) <= set(batch.id)
    np.testing.assert_allclose(batch.weight[np.isin(batch.id, new)], chance.min() / chance.max(), rtol=1e-5)

    with pytest.raises(ValueError, match="row 1 is nan; nothing was changed"):
        buffer.update_priorities(ids[[0, 30]], [5, np.nan])
    with pytest.raises(IndexError, match="shard 1 .*id 3001 was never given"):
        buffer.update_priorities([3001], [1])
    stats = buffer.stats()
    assert (stats.stored, stats.sampled, stats.beta, stats.priority_max) == (43, 6300, 1, priorities.max())
    assert [each.stored for each in stats.shards.values()] == [6, 11, 26]


def test_eviction_and_limits_cover_the_whole(sharded, tmp_path):
    def note(batch):
        with open(tmp_path / f"evicted-{os.getpid()}", "a") as file:
            print(*batch.id, file=file)

    sampler = vecenv.Prioritized(normalize="batch")
    buffer = sharded(2, 21, sampler=sampler, max_uses=1, max_staleness=1, on_evict=note, directory=tmp_path / "frames")
    ids = buffer.extend(steps_of(0, range(10), 3))
    gone = np.setdiff1d(ids, check_every_row(buffer).id)
    assert len(buffer) == 21  # one env fills every shard
    assert sorted(int(i) for path in tmp_path.glob("evicted-*") for i in path.read_text().split()) == gone.tolist()
    with pytest.raises(IndexError, match=f"id {gone[-1]} was evicted"):
        buffer.get(gone[-1:])
    buffer.update_priorities(ids, np.where(ids % 2, 1, 1e9))
    assert buffer.stats().stale_updates == 9
    with pytest.raises(vecenv.NotEnoughData, match="cannot draw 22 rows"):
        buffer.sample(22)
    batch = buffer.sample(20)  # more than the favoured shard has
    assert len(set(batch.id)) == 20 and batch.weight.max() == 1 and buffer.can_sample(1) and not buffer.can_sample(2)
    buffer.version = 2
    assert buffer.version == 2 and not buffer.can_sample(1)
    buffer.clear()
    assert len(buffer) == len(buffer.get([])) == 0 and buffer.extend(steps_of(0, [0], 3)).min() > ids.max()


def test_a_sender_waits_for_a_shard_that_is_behind(sharded, tmp_path):
    def stall(_):
        (tmp_path / "stalled").touch()
        eventually((tmp_path / "go").exists, 60)

    buffer = sharded(1, chunk_size=4)
    impatient = pickle.loads(ray.cloudpickle.dumps(buffer))
    impatient._fleet.timeout = 0.5  # only now: starting an actor may take longer
    steps, writer = steps_of(0, [0], 100), impatient.writer()

    def append(t):
        writer.append(steps.action[[t]], steps.reward[[t]], steps.next_obs[[t]], [False], [False])

    writer.start(steps.obs[:1])
    append(0)
    writer.flush()
    thread = threading.Thread(target=buffer.map_shards, args=(stall,))
    thread.start()
    assert eventually((tmp_path / "stalled").exists)
    with pytest.raises(TimeoutError, match="shard 0 .* has not answered in timeout=0.5"):
        for t in range(1, 100):
            append(t)
    assert t <= 4 * (IN_FLIGHT + 1) + 1
    (tmp_path / "go").touch()
    thread.join()
    impatient._fleet.timeout = 60
    for later in range(t, 100):
        append(later)
    writer.flush()
    batch = buffer.get(buffer.ids(), n_step=100)
    assert_same([batch.obs, batch.steps], [steps.obs, np.arange(100, 0, -1)])


def test_a_refused_chunk_is_reported_and_spoils_no_other(sharded):
    buffer = sharded(1, chunk_size=1)
    other = steps_of(4, [0], 3)
    other.extras = {"x": np.zeros((3, 2))}
    buffer.extend(other)
    steps, writer, errors = steps_of(3, [0], 24), buffer.writer(), []
    writer.start(steps.obs[:1])
    t = 0
    while t < 24:
        step = steps.action[[t]], steps.reward[[t]], steps.next_obs[[t]], steps.terminated[[t]], steps.truncated[[t]]
        try:
            writer.append(*step, extras={"x": np.zeros((1, 3))} if t == 5 else None)
            t += 1
        except ValueError as error:
            errors.append(str(error))
    writer.flush()
    assert len(errors) == 1 and re.match(r"shard 0 .*extras\['x'\] has shape \(3,\)", errors[0])
    batch = check_every_row(buffer, n_step=1)
    assert batch.obs[3:, 2].tolist() == [t for t in range(24) if t != 5]
    assert buffer.get(batch.id[3:4], n_step=20).steps.tolist() == [5]
    assert [len(each) for each in whole_episodes(buffer)] == [3]  # not what came after the gap


def test_one_limiter_governs_all_shards(sharded):
    buffer = sharded(limiter=vecenv.RateLimiter(samples_per_insert=1, min_size=12, tolerance=8, timeout=0.2))
    buffer.extend(steps_of(0, [0, 1], 3))
    assert not buffer.can_sample(4)
    with pytest.raises(vecenv.RateLimited, match="fewer than min_size=12"):
        buffer.sample(4)
    for episodes in ([2, 3], [4, 5]):
        buffer.extend(steps_of(0, episodes, 3))
    with pytest.raises(vecenv.RateLimited, match="must sample first"):
        buffer.extend(steps_of(0, [6, 7], 3))
    collector = collector_of(buffer, range(1, 5))
    with pytest.raises(vecenv.RateLimited, match="must sample first"):
        collector.collect(steps=4)
    assert len(buffer) == 18
    buffer.sample(7), buffer.sample(7)
    with pytest.raises(vecenv.RateLimited, match="must add first"):
        buffer.sample(1)
    collector.collect(steps=4)
    assert len(check_every_row(buffer)) == 26  # the steps that had to wait were kept

    buffer.clear()
    buffer._gate.ask("add", 12)  # as a sender that dies before it sends
    started = time.monotonic()
    with pytest.raises(vecenv.NotEnoughData):
        buffer.sample(1)
    assert time.monotonic() - started >= 0.2


def test_a_sampler_with_nothing_to_draw_lets_an_add_through(sharded):
    limiter = vecenv.RateLimiter(samples_per_insert=1, min_size=6, tolerance=8, timeout=30)
    buffer = sharded(limiter=limiter, max_staleness=0, max_uses=1)

    def finds_nothing_at_once():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(vecenv.NotEnoughData):
            patch.setattr("vecenv.integrations.ray.replay.time", None)  # so it cannot sleep
            buffer.sample(1)

    buffer.extend(steps_of(0, [0, 1], 3))
    buffer.extend(steps_of(0, [2, 3], 3))
    buffer.version = 5
    assert not buffer.can_sample(1)
    buffer.extend(steps_of(0, [4, 5], 3))
    assert set(buffer.sample(6).obs[:, 1]) == {4, 5}
    finds_nothing_at_once()  # spent
    buffer.extend(steps_of(0, [6], 3))
    buffer.version = 6
    finds_nothing_at_once()  # stale

    # A call that is interrupted while it waits is not counted when its turn comes.
    buffer.clear()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(buffer.feeders, "require_fed", partial(signal.raise_signal, signal.SIGINT))  # asked in the wait
        buffer.sample(2)
    buffer.extend(steps_of(0, [7, 8], 3))
    buffer.sample(1)
    assert eventually(lambda: buffer._gate.ask("counts")["samples"] == 1)


def test_a_node_is_removed_in_mid_collection(cluster, sharded, tmp_path):
    node = add_node(cluster, resources={"doomed": 1})
    places = [{"resources": {name: 1}} for name in ("doomed", "far", "far")]
    buffer = sharded(3, 10**5, own=True, chunk_size=8, actor_options=places, sampler=vecenv.Prioritized())
    actor, local = far_actor(buffer, range(4)), collector_of(buffer, range(4, 8))
    ray.get(actor.collect.remote(200))
    local.collect(steps=200)
    before = buffer.get(buffer.ids())
    doomed = buffer.map_shards(lambda _: os.getpid())[0]
    calls = [actor.collect.remote(3000), actor.collect.remote(200)]

    def act_and_remove(obs):
        if node.any_processes_alive() and obs[0, 1] > 20:
            cluster.remove_node(node, allow_graceful=False)
            assert eventually(lambda: not alive(doomed), 30)  # an actor answers for seconds after its raylet has gone
        return act(obs)

    local.policy = act_and_remove
    with pytest.warns(ShardLost, match=r"shard 0 \(on .*\) is lost .* 2 of 3 shards go on") as caught:
        local.collect(steps=1000)
    assert len(caught) == 1
    reports = [text for _, texts in ray.get([*calls, actor.collect.remote(200)]) for text in texts]
    assert len(reports) == 1 and reports[0].startswith("shard 0 ")

    stored = len(buffer)
    assert local.collect(steps=300).steps + ray.get(actor.collect.remote(300))[0] == len(buffer) - stored
    after = check_every_row(buffer)
    assert {episode.obs[0, 2] for episode in whole_episodes(buffer)} == {0}  # none that lost its start
    kept = before.id % 3 != 0
    assert_same(buffer.get(before.id[kept]).obs, before.obs[kept])
    assert set(after.id % 3) == set(buffer.sample(64).id % 3) == set(buffer.map_shards(len)) == {1, 2}
    buffer.update_priorities(before.id, 2)
    assert (list(buffer.stats().lost), buffer.stats().lost_updates) == ([0], np.count_nonzero(~kept))
    with pytest.raises(ShardLost, match="shard 0"):
        buffer.get(before.id)

    buffer.save(tmp_path / "rest")
    with pytest.warns(ShardLost, match="shard 0 was lost before the save"):
        loaded = ShardedReplay.load(tmp_path / "rest")
    with loaded:
        loaded.extend(steps_of(8, range(3), 3))
        assert len(set(check_every_row(loaded, n_step=1).env_id)) == 9 and loaded.map_shards(len)[0] == 3


def drop_connections(buffer, size):
    """A fault of the network, for the shard with this many rows: it hangs up on those who called it."""
    connections = psutil.Process().net_connections("tcp") if len(buffer) == size else []
    ports = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
    for each in connections:
        if each.status == psutil.CONN_ESTABLISHED and each.laddr.port in ports:
            with socket.socket(fileno=os.dup(each.fd)) as own:
                own.shutdown(socket.SHUT_RDWR)


def test_a_shard_that_was_out_of_reach_returns_and_catches_up(sharded):
    buffer = sharded(own=True, chunk_size=4)
    buffer.extend(steps_of(0, [0, 1, 2], 3))
    collector = collector_of(buffer, [3, 7])
    collector.collect(steps=10)

    def lose_shard_0():
        with pytest.warns(ShardLost, match="shard 0 .*ActorUnavailableError.* unless it answers again"):
            assert list(buffer.map_shards(drop_connections, buffer.map_shards(len)[0])) == [1]

    lose_shard_0()
    assert eventually(lambda: not buffer.stats().lost, 30)
    collector.collect(steps=10)
    assert len(check_every_row(buffer)) == 29

    lose_shard_0()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Fleet, "_conclude", lambda *_: None)  # it stays away for these calls
        buffer.version = 3
        buffer.clear()
    assert eventually(lambda: not buffer.stats().lost, 30)
    assert buffer.map_shards(lambda shard: (len(shard), shard.version)) == {0: (0, 3), 1: (0, 3)}


def test_a_dropped_sender_leaves_nothing_open(sharded):
    buffer = sharded(1)
    collector, other = collector_of(buffer, [1, 2]), pickle.loads(ray.cloudpickle.dumps(buffer))
    collector.collect(steps=4)
    unfinished = steps_of(3, [0], 5)
    unfinished.truncated[:] = False
    other.extend(unfinished)
    assert buffer.map_shards(open_streams) == {0: 3}
    del collector, other
    gc.collect()
    assert buffer.map_shards(open_streams) == {0: 0}
    assert len(check_every_row(buffer)) == 9

    def places_after(senders):
        for _ in range(senders):
            collector_of(buffer, [0, 1]).collect(steps=6)  # env 0 ends its episode, and env 1 does not
        return buffer.map_shards(lambda shard: sum(len(each.drafts) for each in shard.core.store.sources))

    assert places_after(1) == places_after(10)


def test_a_killed_sender_leaves_nothing_open_and_an_idle_one_goes_on(sharded):
    buffer = sharded(1)
    doomed, idle = far_actor(buffer, [1, 2]), collector_of(buffer, [3])
    ray.get(doomed.collect.remote(4)), idle.collect(steps=2)
    assert buffer.map_shards(open_streams) == {0: 3}
    psutil.Process(ray.get(doomed.pid.remote())).kill()
    assert eventually(lambda: buffer.map_shards(open_streams) == {0: 1}, 40)
    idle.collect(steps=2)
    assert len(check_every_row(buffer)) == 8


@pytest.mark.parametrize("limited", [False, True])
def test_every_not_yet_raises_the_cause_of_a_dead_feeder(sharded, limited):
    def fail(obs):
        raise ZeroDivisionError

    buffer = sharded(1, limiter=vecenv.RateLimiter(min_size=9) if limited else None)
    for ask in (buffer.can_sample, partial(buffer.can_sample, length=3), partial(buffer.sample, 1)):
        collector = vecenv.Collector(vecenv.DummyVectorEnv([Counter]), fail, buffer)
        collector.start()
        with pytest.raises(ZeroDivisionError):
            while True:
                with contextlib.suppress(vecenv.NotEnoughData):
                    ask()
        with pytest.raises(ZeroDivisionError):
            collector.stop()


def test_an_admitted_draw_waits_for_the_rows_of_a_live_feeder(sharded):
    buffer = sharded(1, chunk_size=2, limiter=vecenv.RateLimiter(samples_per_insert=1))
    with collector_of(buffer, [3]).running():
        assert buffer.sample_sequences(1, 20, burn_in=3, padding="none").mask.all()


def test_an_interrupted_extend_leaves_nothing_for_the_next(sharded, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    buffer, plain = sharded(1), vecenv.ReplayBuffer(100, *SPACES)
    first, second, third = map(plain.get, np.split(plain.extend(steps_of(3, [0], 24)), 3))
    buffer.extend(first)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sender, "wait", interrupt)  # just after the rows are copied
        buffer.extend(second)
    assert_same(buffer.get(buffer.extend(third)).obs, third.obs)
    assert len(check_every_row(buffer)) == 16


def test_an_interrupted_flush_loses_no_step_and_cuts_no_episode(sharded):
    buffer = sharded(1)
    steps, writer = steps_of(0, [0], 999), buffer.writer()
    writer.start(steps.obs[:1])
    for t, ctrl_c in enumerate(each_interrupt(within="senders.py")):
        writer.append(steps.action[[t]], steps.reward[[t]], steps.next_obs[[t]], [False], [False])
        with ctrl_c:
            writer.flush()
        writer.flush()
    batch = buffer.get(buffer.ids(), n_step=999)
    assert_same([batch.obs, batch.steps], [steps.obs[: t + 1], np.arange(t + 1, 0, -1)])


def test_overlapping_saves_do_not_mix(sharded, tmp_path, monkeypatch):
    buffer, call = sharded(1, directory=tmp_path / "frames"), Fleet.call
    buffer.extend(steps_of(0, [0], 3))

    def overtake(self, index, method, *args):
        if method == "read":
            buffer.extend(steps_of(0, [1], 3))
            call(self, index, "snapshot", "another")
        return call(self, index, method, *args)

    monkeypatch.setattr(Fleet, "call", overtake)
    with pytest.raises(RuntimeError, match="another handle's save"):
        buffer.save(tmp_path / "replay")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]  # nor has the other's snapshot a name


def test_losing_every_shard_is_an_error(sharded):
    buffer = sharded(own=True)
    buffer.extend(steps_of(0, [0, 1], 3))
    ray.kill(buffer._fleet.actors[1])
    assert eventually(lambda: not _answers(buffer._fleet.actors[1]))
    with pytest.warns(ShardLost, match="shard 1"):
        assert (buffer.extend(steps_of(0, [2, 3], 3)) < 0).tolist() == [False] * 3 + [True] * 3
    ray.kill(buffer._fleet.actors[0])
    assert eventually(lambda: not _answers(buffer._fleet.actors[0]))
    with pytest.warns(ShardLost), pytest.raises(ShardLost, match="no shard is left.*shard 1.*shard 0"):
        buffer.sample(1)


def _answers(actor):
    try:
        return bool(ray.get(actor.host.remote()))
    except ray.exceptions.RayActorError:
        return False


def test_a_loaded_buffer_goes_on_as_the_saved_one(sharded, tmp_path):
    limiter = vecenv.RateLimiter(min_size=2)
    buffer = sharded(2, 101, sampler=vecenv.Prioritized(anneal_steps=9), info_keys="all", limiter=limiter)
    collector_of(buffer, range(4)).collect(steps=150)
    buffer.version = 7
    vecenv.Collector(vecenv.DummyVectorEnv(counters([3] * 4)), act, buffer, seed=3).reset()
    buffer.update_priorities(buffer.sample(30).id, np.arange(30))
    buffer.save(tmp_path / "replay")
    assert os.listdir(tmp_path) == ["replay"]
    with ShardedReplay.load(tmp_path / "replay") as loaded:
        assert (loaded.capacity, loaded.version, loaded.limiter) == (101, 7, limiter)
        assert loaded.map_shards(open_streams) == {0: 0, 1: 0}  # their senders are gone
        assert pickle.loads(ray.cloudpickle.dumps(loaded)).seeds.unseen(3, 4) == 7
        for _ in range(3):
            assert_same(vars(loaded.sample(20, n_step=3)), vars(buffer.sample(20, n_step=3)))
        collector_of(loaded, range(4, 8)).collect(steps=12)
        assert len(set(check_every_row(loaded).env_id)) == 8
    for use in (len, ShardedReplay.writer, lambda closed: closed.sample(1)):
        with pytest.raises(RuntimeError, match="closed"):
            use(loaded)
    assert eventually(lambda: not any(map(_answers, loaded._fleet.actors))) and ray.is_initialized()


def test_a_version_1_checkpoint_opens_and_a_bad_one_is_named(cluster, tmp_path):
    with ShardedReplay.load(SAMPLE, capacity=500) as loaded:
        assert loaded.map_shards(lambda shard: shard.capacity) == {0: 250, 1: 250}
        batch = check_every_row(loaded)
        assert (len(batch), loaded.num_shards, loaded.version, loaded.sampler.alpha) == (40, 2, 3, 0.5)
        assert_same(batch.info["t"], batch.obs[:, 2])
    with zipfile.ZipFile(SAMPLE) as old, zipfile.ZipFile(tmp_path / "newer", "w") as new:
        new.writestr("header.json", json.dumps(json.loads(old.read("header.json")) | {"version": 99}))
    (tmp_path / "short").write_bytes(SAMPLE.read_bytes()[:-200])
    vecenv.ReplayBuffer(5, *SPACES).save(tmp_path / "plain")
    for name, message in {"newer": "upgrade vecenv", "short": "truncated", "plain": "ReplayBuffer.load"}.items():
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            ShardedReplay.load(tmp_path / name)
    with zipfile.ZipFile(SAMPLE) as old, zipfile.ZipFile(tmp_path / "huge", "w") as new:
        header = json.loads(old.read("header.json"))
        header["options"]["observation_space"]["Box"][2] = {"tuple": [20_000_000]}
        for name in old.namelist():
            new.writestr(name, json.dumps(header) if name == "header.json" else old.read(name))
    with pytest.raises(ValueError, match="damaged: its header declares .*20000000"):
        ShardedReplay.load(tmp_path / "huge")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_shards": 0}, ValueError, "num_shards must be at least 1"),
        ({"num_shards": 10**9, "capacity": 10**9}, MemoryError, "num_shards=1000000000 needs"),
        ({"capacity": 1}, ValueError, "capacity must be at least 2"),
        ({"chunk_size": 0.5}, TypeError, "chunk_size"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"frame_stak": 4}, TypeError, "frame_stak"),
        ({"frame_stack": 4}, ValueError, "frame_stack"),
        ({"limiter": vecenv.RateLimiter(min_size=10**6)}, ValueError, "min_size"),
        ({"actor_options": [{}]}, ValueError, "a list of 2"),
        ({"actor_options": {"max_task_retries": 1}}, ValueError, "max_task_retries=1"),
        ({"actor_options": {"name": "one", "get_if_exists": True}}, ValueError, "get_if_exists=True"),
        ({"actor_options": {"num_gpus": 99}}, ValueError, "no node of the cluster has that much"),
        ({"actor_options": {"resources": {"far": 10}}, "timeout": 1}, RuntimeError, "Ray did not start shard"),
        ({"num_shards": 1, "capacity": 10**13}, MemoryError, "shard 0 .* needs about"),
    ],
)
def test_bad_options_are_named(sharded, options, error, message):
    with pytest.raises(error, match=message):
        sharded(own=True, **options)


def test_bad_calls_fail_at_the_sender(sharded):
    buffer = sharded(1)
    wide, narrow = steps_of(0, [0], 3), steps_of(0, [0], 3)
    wide.env_id, narrow.obs = np.full(3, 2**32), narrow.obs[:, :2]
    for call, error, message in [
        (lambda: buffer.extend(wide), ValueError, "env ids must be below 2"),
        (lambda: buffer.extend(narrow), vecenv.SpaceMismatch, "expected shape"),
        (lambda: buffer.extend(steps_of(0, [0], 3), priority=1), ValueError, "Prioritized"),
        (lambda: buffer.writer().append([0], [0], wide.obs[:1], [False], [False]), RuntimeError, "writer.start"),
        (lambda: buffer.sample(0), ValueError, "batch_size"),
        (lambda: buffer.sample(sys.maxsize), MemoryError, "smaller batch_size"),
        (lambda: buffer.sample_sequences(2, sys.maxsize), MemoryError, "smaller batch_size"),
        (lambda: buffer.sample_timesteps(2, sys.maxsize), ValueError, "can ever hold"),
        (lambda: buffer.can_sample(2, padding="none"), ValueError, "both its length and its padding"),
        (lambda: buffer.map_shards("len"), TypeError, "function"),
        (lambda: buffer.map_shards(lambda _, by: 1 / by, by=0), ZeroDivisionError, "shard 0"),
        (lambda: pickle.dumps(buffer.writer()), TypeError, "pass the ShardedReplay"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert len(buffer) == 0


def test_the_example_runs(cluster, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    command = [sys.executable, ROOT / "examples/apex_ray.py", "--updates", "60", "--warmup", "500"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert re.search(r"update 60: .* sampled 15360", done.stdout), done.stdout


def test_vector_rewards_and_pickled_extras_through_a_checkpoint(sharded, tmp_path):
    buffer, batch = sharded(reward_space=spaces.Box(0, 99, (2,))), steps_of(0, range(4), 3)
    with pytest.raises(vecenv.SpaceMismatch, match="reward_space="):
        buffer.extend(batch)
    batch.reward, batch.extras = batch.obs[:, 1:] + 1.0, {"span": [slice(1)] * 12}
    buffer.extend(batch)
    with pytest.warns(UserWarning, match=r"allow_pickle=True.*extras\['span'\]"):
        buffer.save(tmp_path / "file")
    with pytest.raises(ValueError, match="allow_pickle"):
        ShardedReplay.load(tmp_path / "file")
    with ShardedReplay.load(tmp_path / "file", allow_pickle=True) as loaded:
        drawn = loaded.sample(30, n_step=2, gamma=1.0)
        assert loaded.reward_space == buffer.reward_space
    expected = [[2 * e + 2, 2 * t + 3] if t < 2 else [e + 1, 3] for _, e, t in drawn.obs.tolist()]
    assert drawn.reward.tolist() == expected and drawn.discount.shape == (30,)


def test_hindsight_timesteps_and_episodes_over_shards(sharded):
    point, calls = SPACES[0], []
    spaces_ = spaces.Dict(achieved_goal=point, desired_goal=point), SPACES[1]
    buffer, batch = sharded(spaces=spaces_, sampler=vecenv.Prioritized(), seed=0), steps_of(0, range(6), 4)
    batch.obs, batch.next_obs = ({"achieved_goal": x, "desired_goal": 0 * x} for x in (batch.obs, batch.next_obs))
    ids = buffer.extend(batch)
    assert sorted(each.tolist() for each in buffer.episodes()) == sorted(ids.reshape(6, 4).tolist())

    def reached(achieved, desired, info):
        calls.append(os.getpid())
        return (achieved == desired).all(axis=1)

    her = vecenv.Hindsight(lambda *goals: reached(*goals) - 1.0, reached, ratio=1)
    drawn = buffer.sample(60, n_step=3, gamma=1.0, hindsight=her)
    ahead = drawn.obs["desired_goal"] - drawn.obs["achieved_goal"]
    assert calls == [os.getpid()] * 2 and not ahead[:, :2].any() and set(ahead[:, 2]) == {1, 2, 3, 4}
    assert_same(drawn.steps, ahead[:, 2].clip(max=3))
    assert_same(drawn.next_obs["achieved_goal"][:, 2], drawn.obs["achieved_goal"][:, 2] + drawn.steps)
    assert drawn.reward.tolist() == (1 - ahead[:, 2]).tolist() and (drawn.terminated == (ahead[:, 2] <= 3)).all()

    steps = buffer.sample_timesteps(20, 12)
    _, episode, t = np.moveaxis(steps.obs["achieved_goal"], -1, 0)
    assert (t == (t[:, :1] + np.arange(12)) % 5).all() and (np.diff(episode) == 2 * steps.first[:, 1:]).all()
    assert (steps.step_id == np.where(t == 4, -1, ids.take(4 * episode + t, mode="clip"))).all()
    buffer.update_extras(steps.step_id, {"latent": steps.obs["achieved_goal"]})
    updated = buffer.get(steps.step_id[~steps.last])
    assert_same(updated.extras["latent"], updated.obs["achieved_goal"])

    assert buffer.can_sample(length=15) and not buffer.can_sample(length=16)
    assert buffer.can_sample(length=5, padding="zero") and not buffer.can_sample(length=5, padding="none")
    assert set(buffer.sample_sequences(200, 3, burn_in=1, padding="none").id) == set(ids[1::4])
    for error, message, call in [
        (vecenv.NotEnoughData, "16 timesteps of one env", lambda: buffer.sample_timesteps(1, 16)),
        (TypeError, "sample_range=.* no meaning", lambda: buffer.sample_sequences(1, 2, sample_range=slice(3))),
        (TypeError, "cross_episodes=True has no", lambda: buffer.sample_sequences(1, 2, cross_episodes=True)),
        (IndexError, "never given", lambda: buffer.update_extras([999], {"latent": [[0, 0, 0]]})),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_stacks_on_the_last_axis_move_to_shards_and_back(sharded):
    stacks, options = (spaces.Box(0, 99, (2, 4), np.uint8), SPACES[1]), {"frame_stack": 2, "stack_axis": -1}
    obs = np.arange(13)[:, None, None] + np.array([[0, 0, 1, 1], [20, 40, 21, 41]])
    small, large = (vecenv.ReplayBuffer(size, *stacks, **options) for size in (10, 50))
    small.extend(
        vecenv.Batch(obs[:-1], np.arange(12), np.zeros(12), obs[1:], np.arange(12) % 4 == 3, np.zeros(12, bool))
    )
    (buffer := sharded(spaces=stacks, **options)).extend(small.get(small.ids()))
    large.extend(buffer.get(buffer.ids()))
    for each in (buffer, large):
        episodes = sorted(each.get(ids).next_obs.tolist() for ids in each.episodes())
        assert episodes == [obs[5:9].tolist(), obs[9:].tolist()]


def test_fields_strides_first_priorities_and_batches_over_shards(sharded):
    buffer = sharded(sampler=vecenv.Prioritized(), stride=4, limiter=vecenv.RateLimiter())
    factories = [partial(Counter, env, length_of(env)) for env in range(3)]
    collector = vecenv.Collector(
        vecenv.DummyVectorEnv(factories), lambda obs: vecenv.Decision(obs[:, 0], priority=obs[:, 2] + 2), buffer
    )
    collector.collect(steps=300)
    rows = buffer.get(buffer.ids(), fields=["obs", "priority"])
    assert rows.as_dict().keys() == {"obs", "priority"} and (rows.priority == rows.obs[:, 2] + 2).all()
    batches = vecenv.Mix([buffer]).batches(16, 3, n_step=2, fields=["obs", "steps", "id"])
    for batch in [next(batches) for _ in range(3)]:
        assert not (batch.obs[:, 0, 2] % 4).any() and batch.steps.max() == 2 and batch.next_obs is None
    batches.close()
    assert buffer._gate.ask("counts")["samples"] == 3 * 16 * 3
