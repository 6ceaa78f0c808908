"""Ctrl-C at every call of each operation that changes a buffer."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces

from tests.buffers.support import CHOICE, POINT, assert_same, filled, open_files_in, points, step, steps
from tests.interrupts import each_interrupt
from vecenv import Batch, Prioritized, RateLimiter, ReplayBuffer, RolloutBuffer

ENVS = (0, 1)
# The quick run takes every eleventh point.
THINNED = pytest.mark.parametrize("every", [11, pytest.param(1, marks=pytest.mark.slow)])


def assert_true_rows(batch):
    assert_same(batch.obs, np.float32([batch.env_id, batch.action]).T.copy())
    assert_same(batch.next_obs, np.float32([batch.env_id, batch.action + batch.steps]).T.copy())


def assert_unlocked(buffer):
    lock = buffer.core.lock
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: lock.acquire(blocking=False) and not lock.release()).result()


def later_steps():
    parts = [Batch(*step(t, ENVS, terminated=t == 5), env_id=np.array(ENVS)) for t in range(4, 10)]
    return Batch.concatenate(parts)


OPERATIONS = {
    "add": lambda b, w: b.add(*step(4, ENVS), extras={"new": [4.5, 4]}, priority=7),
    "extend": lambda b, w: b.extend(later_steps(), priority=7),
    "start": lambda b, w: w.start(points(4, (0, 1, 2)), info={"a": [1, 2, 3]}, mid_episode=[1, 1, 1]),
    "append": lambda b, w: w.append(*step(4, ENVS, truncated=True)[1:]),
    "cut": lambda b, w: (w.cut([1]), w.cut()),
    "sample": lambda b, w: (b.sample(9, n_step=2), b.sample_sequences(1, 2)),
    "episodes": lambda b, w: (b.sample_episodes(1), b.sample_episodes(1)),
    "update": lambda b, w: b.update_priorities([0, 7, 9], [7, 7, 7]),
    "version": lambda b, w: (setattr(b, "version", 1), b.stats()),
    "clear": lambda b, w: b.clear(),
}


def busy(**options):
    """A full buffer that was drawn from, with whole episodes, and a writer and `add` both about to take step 4."""
    buffer = ReplayBuffer(7, POINT, CHOICE, info_keys="all", seed=0, **options)
    writer = buffer.writer()
    writer.start(points(2, ENVS))
    for t in (2, 3):
        writer.append(*step(t, ENVS)[1:])
        buffer.add(*step(t, (2, 3), terminated=t == 3), env_ids=(2, 3))
    buffer.add(*step(3, ENVS))
    buffer.sample(1, sample_range=slice(1))
    return buffer, writer


@THINNED
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_buffer_with_every_option(name, every):
    options = {"sampler": Prioritized(), "max_uses": 3, "max_staleness": 5, "limiter": RateLimiter(1, tolerance=999)}
    for ctrl_c in each_interrupt(every=max(every, 3) * (5 if name == "extend" else 1)):  # extend repeats an add
        left = []
        buffer, writer = busy(on_evict=left.append, **options)
        with ctrl_c:
            OPERATIONS[name](buffer, writer)
        assert_unlocked(buffer)
        state, stats = buffer.state_dict(), buffer.stats()
        arrays, counts = state["arrays"], state["header"]["state"]["limiter"]
        assert counts["inserts"] == stats.added or name == "clear"
        assert name == "append" or (arrays["rows/priority"][buffer.ids() >= 10] == 7).all()
        assert stats.eligible == np.count_nonzero(arrays["rows/uses"] < 3) and arrays["rows/uses"].max(initial=0) <= 3
        assert stats.evicted_unused == stats.evicted - (stats.evicted > 3)  # only id 3 was drawn before it left
        if name == "cut" and 1 not in writer.started():
            writer.start(points(50, [1]), env_ids=[1])
            writer.append(*step(50, [1])[1:], env_ids=[1])
            assert buffer.state_dict()["arrays"]["rows/previous"][-1] == -1
        writer.start(points(20, ENVS))
        writer.append(*step(20, ENVS, terminated=True)[1:])
        buffer.add(*step(30, ENVS))
        assert [row for batch in left for row in batch.id] + buffer.ids().tolist() == [*range(buffer.stats().added)]
        for each in (buffer, pickle.loads(pickle.dumps(buffer))):
            for batch in (*left, each.get(each.ids(), n_step=3), *each.sample_episodes(1), each.sample(3, n_step=3)):
                assert_true_rows(batch)
            assert each.state_dict()["arrays"]["rows/uses"].max() <= 3


@pytest.mark.parametrize("name", ["start", "append", "clear"])
def test_a_plain_buffer(name):
    for ctrl_c in each_interrupt():
        buffer, writer = busy()
        with ctrl_c:
            OPERATIONS[name](buffer, writer)
        writer.start(points(20, ENVS))
        writer.append(*step(20, ENVS)[1:])
        assert_true_rows(buffer.get(buffer.ids(), n_step=3))
        stats = buffer.stats()
        assert stats.evicted_unused == stats.evicted - (stats.evicted > 3)


@THINNED
@pytest.mark.parametrize("storage", ["plain", "compress", "directory"])
def test_while_the_frame_pool_grows(storage, every, tmp_path):
    large = spaces.Box(0, 255, (2, 40_000), np.uint8)
    space = spaces.Dict(a=large, b=spaces.Box(0, 255, (70_000,), np.uint8), c=POINT)
    options = {"plain": {}, "compress": {"compress": True}, "directory": {"directory": tmp_path}}[storage]

    def add(buffer, values):
        """Episodes of one step, which need two frames a row."""
        values = np.uint8(values)
        obs, next_obs = (
            {"a": (values + i)[:, None, None] + large.low, "b": (values + i)[:, None] + space["b"].low} for i in (0, 1)
        )
        c = {"c": points(0, values)}
        buffer.add(obs | c, values, values, next_obs | c, values >= 0, values < 0)

    for ctrl_c in each_interrupt(every=every):
        buffer = ReplayBuffer(6, space, CHOICE, **options)
        add(buffer, [10, 20, 30])
        size = len(buffer.core.store.pools[0].in_rows())
        with ctrl_c:
            add(buffer, [40, 50, 60])
        add(buffer, [70, 80])
        batch = buffer.get(buffer.ids())
        assert batch.action[-2:].tolist() == [70, 80] and len(batch) >= 5
        for key in "ab":
            assert (batch.action == batch.obs[key].T).all() and (batch.action + 1 == batch.next_obs[key].T).all()
    assert len(buffer.core.store.pools[0].in_rows()) > size


@THINNED
@pytest.mark.slow
def test_load_state_dict_is_whole_or_nothing(every):
    options = {"sampler": Prioritized(), "limiter": RateLimiter(1, tolerance=99)}
    old, new = (filled(count, 4, **options).state_dict() for count in (2, 5))
    for ctrl_c in each_interrupt(every=every):
        buffer = filled(2, 4, **options)
        with ctrl_c:
            buffer.load_state_dict(new)
        assert_same(buffer.state_dict(), old if len(buffer) == 2 else new)
        buffer.add(*step(buffer.stats().added, terminated=True))
        assert [len(each) for each in buffer.core.whole_episodes()] == ([3] if len(buffer) == 3 else [])


@pytest.mark.parametrize("every", [41, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["buffer.ckpt", "buffer.h5"])
def test_save_and_load_raise_it_and_leave_one_whole_file(name, every, tmp_path):
    old, new, path = filled(2), filled(3), tmp_path / name
    old.save(path)
    saved = path.read_bytes()
    for ctrl_c in each_interrupt(every=every):
        path.write_bytes(saved)
        with ctrl_c:
            new.save(path)
        assert os.listdir(tmp_path) == [name]
        if path.read_bytes() != saved:
            assert_same(ReplayBuffer.load(path).state_dict(), new.state_dict())
    for ctrl_c in each_interrupt(every=2 * every + 1):
        with ctrl_c:
            loaded = ReplayBuffer.load(path)
    assert len(loaded) == 3


def test_a_second_close_finishes_the_first(tmp_path):
    for ctrl_c in each_interrupt():
        buffer = filled(2, directory=tmp_path)
        with ctrl_c:
            buffer.close()
        buffer.close()
        assert not os.listdir(tmp_path) and not open_files_in(tmp_path)


@THINNED
def test_a_rollout_buffer(every):
    first = steps(16)
    first.extras = {"value": np.zeros(16)}
    for ctrl_c in each_interrupt(every=every):
        buffer = RolloutBuffer(POINT, CHOICE)
        buffer.extend(first)
        with ctrl_c:
            buffer.add(*step(16), extras={"value": [0]})  # the ring grows
            buffer.compute_advantages(lambda batch: 0 * batch.reward, gamma=0)
            buffer.clear()
        buffer.add(*step(17), extras={"value": [0]})
        buffer.compute_advantages(lambda batch: 0 * batch.reward, gamma=0)
        (batch,) = buffer.minibatches(1)
        assert len(batch) in (1, 17, 18) and batch.advantage.tolist() == batch.action.tolist()
        assert_true_rows(batch)
