"""A buffer and a naive list under the same random calls: adding, transitions, limits and checkpoints."""

import importlib.util
import itertools
import os
import pickle
import tempfile

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
)

from tests.buffers.model import (
    ACTIONS,
    ARRAYS,
    DEPTH,
    OBSERVATIONS,
    Model,
    Row,
    Seen,
    Stream,
    batch_of,
    columns_of,
    dict_at,
)
from tests.buffers.support import assert_same
from vecenv import Batch, NotEnoughData, Prioritized, RateLimiter, ReplayBuffer, SpaceMismatch

ENVS = (0, 1, 2, 5, 2**40)
ALPHA, BETA, EPS = 0.7, 0.5, 0.01
randoms = st.integers(0, 2**32).map(np.random.default_rng)
bounds = st.none() | st.integers(-8, 8)
ranges = st.none() | st.builds(slice, bounds, bounds, st.sampled_from([None, None, 2, -1]))


def leaves_at(obs, at):
    cameras, mission = obs["cameras"], obs["mission"]
    for i in at:
        mission = mission[i]
    arrays = {key: obs[key][at] for key in ARRAYS}
    return {"cameras": {side: cameras[side][at] for side in cameras}, "mission": mission, **arrays}


class BufferMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.serials = itertools.count(1)
        self.reported = []

    def teardown(self):
        if hasattr(self, "buffer"):
            self.buffer.close()  # Windows deletes no file that is open
        self.folder.cleanup()

    @initialize(rng=randoms)
    def build(self, rng):
        def one_of(*choices):
            return choices[rng.integers(len(choices))]

        self.normalize = one_of(None, "buffer", "batch")
        self.info_keys = one_of((), "all", ("serial", "a/b"))
        self.model = Model(one_of(1, 2, 3, 7, 16, 70), one_of(None, None, 1, 3), one_of(None, None, 0, 2))
        self.placement = {"directory": one_of(None, self.folder.name), "on_evict": one_of(None, self.note_eviction)}
        self.scale = np.array(one_of(1.0, [1.0, -2.0]))  # a row's reward is its number times this
        stacked = one_of((), ("left",), ("left", "right"), ("left", "last"))
        self.rows_are = {
            "reward_space": spaces.Box(-np.inf, np.inf, self.scale.shape),
            "frame_stack": {f"cameras/{side}": DEPTH for side in stacked},
            "stack_axis": {"cameras/last": -1} if "last" in stacked else None,
            "info_keys": self.info_keys,
        }
        self.buffer = ReplayBuffer(
            self.model.capacity,
            OBSERVATIONS,
            ACTIONS,
            sampler=self.normalize and Prioritized(ALPHA, BETA, eps=EPS, normalize=self.normalize),
            compress=one_of(False, bool(importlib.util.find_spec("lz4"))),
            max_uses=self.model.max_uses,
            max_staleness=self.model.max_staleness,
            seed=0,
            limiter=one_of(None, RateLimiter(1, tolerance=1e9, timeout=0)),
            **self.placement,
            **self.rows_are,
        )
        self.endings = one_of(0.05, 0.3, 0.9)
        self.writers = [self.buffer.writer(), self.buffer.writer()]
        self.streams = {}

    def note_eviction(self, batch):
        self.reported.append(batch)

    def stream(self, source, env):
        return self.streams.setdefault((source, env), Stream())

    def some_envs(self, rng):
        """Env ids, and the argument that names them."""
        if rng.random() < 0.3:
            return list(range(rng.integers(1, 4))), None
        envs = rng.choice(ENVS[: 4 + (rng.random() < 0.1)], rng.integers(1, 5), replace=False)
        return envs.tolist(), envs if rng.random() < 0.7 else envs.tolist()

    def fresh(self, rng):
        serial = next(self.serials)
        paddings = [serial] * (DEPTH - 1), [0] * (DEPTH - 1), [next(self.serials) for _ in range(DEPTH - 1)]
        return Seen((*paddings[rng.integers(3)], serial))

    def some_info(self, rng):
        serial = next(self.serials)
        entries = {"serial": serial + (0.5 if serial > 60 else 0), "a/b": {"é.": serial}, "note": f"n{serial}"}
        return {key: value for key, value in entries.items() if rng.random() < min(serial / 50, 0.6)}

    def take_step(self, rng, env, stream, obs, info):
        shifts = rng.random() < 0.95
        next_obs = Seen((*obs.frames[1:], next(self.serials))) if shifts else self.fresh(rng)
        flags = (rng.random(2) < self.endings / 2).tolist()
        row = Row(len(self.model.rows), env, obs, next_obs, *flags, info, self.some_info(rng), self.some_info(rng))
        self.model.put(stream, row)
        return row

    def arguments(self, rows):
        action = np.array([row.id for row in rows]), tuple(f"do{row.id}" for row in rows)
        flags = np.array([row.terminated for row in rows]), np.array([row.truncated for row in rows])
        positional = (
            action,
            np.array([row.reward * self.scale for row in rows]),
            batch_of([row.next_obs for row in rows]),
            *flags,
        )
        return positional, {name: columns_of([getattr(row, name) for row in rows]) for name in ("next_info", "extras")}

    def whole_steps(self, rng, envs):
        rows = []
        for env in envs:
            stream = self.stream("add", env)
            if stream.obs is not None and rng.random() < 0.1:
                stream = self.streams["add", env] = Stream()
            rows.append(self.take_step(rng, env, stream, stream.obs or self.fresh(rng), self.some_info(rng)))
        priority = None
        if self.normalize and rng.random() < 0.3:
            priority = rng.random(len(rows)) * 3
            self.set_priorities([row.id for row in rows], priority)
        positional, named = self.arguments(rows)
        named["info"] = columns_of([row.info for row in rows])
        return rows, (batch_of([row.obs for row in rows]), *positional), named, priority

    def set_priorities(self, ids, priorities):
        for row_id, priority in zip(ids, priorities, strict=True):
            if row_id >= self.model.oldest:
                self.model.rows[row_id].priority = priority
                self.model.largest = max(self.model.largest, priority)

    @rule(rng=randoms, times=st.integers(1, 5))
    def add(self, rng, times):
        for _ in range(times):
            envs, env_ids = self.some_envs(rng)
            rows, positional, named, priority = self.whole_steps(rng, envs)
            ids = self.buffer.add(*positional, env_ids=env_ids, priority=priority, **named)
            assert ids.tolist() == [row.id for row in rows]

    @rule(rng=randoms, count=st.integers(1, 30))
    def extend(self, rng, count):
        envs = rng.choice(self.some_envs(rng)[0], count).tolist()
        rows, positional, named, priority = self.whole_steps(rng, envs)
        ids = self.buffer.extend(Batch(*positional, env_id=envs if any(envs) else None, **named), priority)
        assert ids.tolist() == [row.id for row in rows]

    @rule(rng=randoms, source=st.integers(0, 1), times=st.integers(1, 8))
    def write(self, rng, source, times):
        writer = self.writers[source]
        for _ in range(times):
            envs, env_ids = self.some_envs(rng)
            starting = [env for env in envs if self.stream(source, env).obs is None or rng.random() < 0.05]
            for env in starting:
                if self.stream(source, env).obs is not None:
                    self.streams[source, env] = Stream()
                self.stream(source, env).obs, self.stream(source, env).info = self.fresh(rng), self.some_info(rng)
            if started := [self.stream(source, env) for env in starting]:
                obs, info = batch_of([each.obs for each in started]), columns_of([each.info for each in started])
                headless = rng.random(len(started)) < 0.2
                for each, flag in zip(started, headless, strict=True):
                    if flag:
                        each.headless, each.chain = True, object()
                which = env_ids if starting == envs else starting
                writer.start(obs, env_ids=which, info=info, mid_episode=headless if headless.any() else None)
            streams = [self.stream(source, env) for env in envs]
            rows = [self.take_step(rng, env, s, s.obs, s.info) for env, s in zip(envs, streams, strict=True)]
            positional, named = self.arguments(rows)
            writer.append(*positional, env_ids=env_ids, **named)

    @rule(rng=randoms, source=st.integers(0, 1), how=st.sampled_from(["some", "some", "all", "drop"]))
    def cut(self, rng, source, how):
        envs = self.some_envs(rng)[0] if how == "some" else ENVS
        if how == "drop":
            self.writers[source] = self.buffer.writer()
        else:
            self.writers[source].cut(envs if how == "some" else None)
        for env in envs:
            self.streams.pop((source, env), None)

    @rule()
    def refused_add(self):
        seen = batch_of([Seen((1, 2, 3))])
        with pytest.raises(SpaceMismatch):
            self.buffer.add(seen | {"state": np.zeros((1, 3))}, ([0], ["a"]), [0.0], seen, [False], [False])

    @rule(step=st.integers(0, 2))
    def advance_version(self, step):
        self.model.version += step
        self.buffer.version += step

    @precondition(lambda self: len(self.model.rows) % 4 == 0)
    @rule()
    def clear(self):
        self.buffer.clear()
        self.model.oldest = len(self.model.rows)

    @precondition(lambda self: self.normalize and self.model.rows)
    @rule(rng=randoms)
    def update_priorities(self, rng):
        ids = rng.integers(max(self.model.oldest - 2, 0), len(self.model.rows), 6)
        priorities = rng.choice([0, 0.1, 1, 50], 6) * rng.random()
        self.buffer.update_priorities(ids, priorities)
        self.set_priorities(ids, priorities)
        self.model.stale_updates += int((ids < self.model.oldest).sum())

    @rule(how=st.sampled_from(["state.ckpt", "state.h5", "pickle", "state_dict"]))
    def round_trip(self, how):
        path = os.path.join(self.folder.name, how)
        if how == "pickle":
            twin = pickle.loads(pickle.dumps(self.buffer))
            if self.buffer.can_sample(2):
                batch = self.buffer.sample(2, n_step=2)
                assert_same(twin.sample(2, n_step=2), batch)
                self.count_draws(batch, self.model.stored, 2)
            return
        if how == "state_dict":
            self.buffer.load_state_dict(self.buffer.state_dict())
        else:
            self.buffer.save(path)
            self.buffer = ReplayBuffer.load(path, **self.placement)
            self.writers = [self.buffer.writer(), self.buffer.writer()]
        newest = {row.env: row for row in self.model.stored}.values()
        self.streams = {("add", row.env): Stream(row.next_obs, headless=True) for row in newest if not row.done}

    def count_draws(self, batch, candidates, steps):
        model, ids = self.model, batch.id.tolist()
        weights = np.ones(len(ids))
        if self.normalize:
            rivals = (
                [model.rows[i] for i in ids] if self.normalize == "batch" else filter(model.draws_left, model.stored)
            )
            lowest = min(row.priority for row in rivals) + EPS
            weights = np.array([((model.rows[i].priority + EPS) / lowest) ** (-ALPHA * BETA) for i in ids])
        assert batch.weight.dtype == np.float32
        np.testing.assert_allclose(batch.weight, weights, rtol=1e-6)
        for row_id in ids:
            assert row_id in [row.id for row in candidates] and model.draws_left(model.rows[row_id]) > 0
            model.rows[row_id].uses += 1
        model.sampled += steps

    @precondition(lambda self: self.model.stored)
    @rule(
        count=st.integers(1, 6),
        n_step=st.integers(1, 5),
        gamma=st.sampled_from([0, 0.5, 1]),
        within=ranges,
    )
    def sample(self, count, n_step, gamma, within):
        assert self.buffer.can_sample(count) == (sum(map(self.model.draws_left, self.model.stored)) >= count)
        candidates = self.model.stored[within or slice(None)]
        if sum(map(self.model.draws_left, candidates)) < count:
            with pytest.raises(NotEnoughData):
                self.buffer.sample(count, sample_range=within)
            return
        batch = self.buffer.sample(count, n_step=n_step, gamma=gamma, sample_range=within)
        assert len(batch) == count
        self.count_draws(batch, candidates, count)
        self.check_windows(batch, n_step, gamma)

    @precondition(lambda self: self.model.stored)
    @rule(count=st.integers(1, 3))
    def sample_episodes(self, count):
        episodes = self.model.episodes()
        if sum(min(map(self.model.draws_left, rows)) for rows in episodes) < count:
            with pytest.raises(NotEnoughData):
                self.buffer.sample_episodes(count)
            return
        batches = self.buffer.sample_episodes(count)
        assert len(batches) == count
        for batch in batches:
            (rows,) = [rows for rows in episodes if [row.id for row in rows] == batch.id.tolist()]
            self.check_windows(batch, 1, 0.99)
            for row in rows:
                assert self.model.draws_left(row) > 0
                row.uses += 1
            self.model.sampled += len(rows)

    @rule(n_step=st.sampled_from([1, 3, 100]))
    def read_everything(self, n_step):
        self.check_windows(self.buffer.get(self.buffer.ids(), n_step=n_step, gamma=0.5), n_step, 0.5)
        whole = [batch.id.tolist() for batch in self.buffer.core.whole_episodes()]
        assert whole == [ids.tolist() for ids in self.buffer.episodes()]
        assert whole == [[row.id for row in rows] for rows in self.model.episodes()]
        with pytest.raises(IndexError):
            self.buffer.get([self.model.oldest - 1])

    @rule()
    def stats(self):
        """A rule and not an invariant, because it brings the sum tree up to date, which should sometimes lag."""
        stats, model = self.buffer.stats(), self.model
        uses = [row.uses for row in model.rows[: model.oldest]]
        assert (stats.stored, stats.added, stats.evicted) == (len(model.stored), len(model.rows), model.oldest)
        assert stats.eligible == sum(model.draws_left(row) > 0 for row in model.stored)
        assert (stats.sampled, stats.stale_updates) == (model.sampled, model.stale_updates)
        assert stats.evicted_unused == uses.count(0)
        assert stats.evicted_uses_mean == (sum(uses) / len(uses) if uses else None)

    @invariant()
    def holds_the_newest_rows_and_reports_the_rest(self):
        assert self.buffer.ids().tolist() == [row.id for row in self.model.stored]
        if self.placement["on_evict"]:
            left = [batch if isinstance(batch, list) else batch.id.tolist() for batch in self.reported]
            assert list(itertools.chain(*left)) == list(range(self.model.oldest))
            for batch in (batch for batch in self.reported if isinstance(batch, Batch)):
                for i, row_id in enumerate(batch.id):
                    self.check_window(batch, (i,), [self.model.rows[row_id]], 0.99)
            self.reported[:] = left

    def check_windows(self, batch, n_step, gamma):
        for i, row_id in enumerate(batch.id):
            self.check_window(batch, (i,), self.model.around(self.model.rows[row_id])[1][:n_step], gamma)

    def check_window(self, batch, at, window, gamma, padding=False):
        first, last = window[0], window[-1]
        assert_same(leaves_at(batch.obs, at), first.obs.value())
        assert_same(leaves_at(batch.next_obs, at), last.next_obs.value())
        assert (batch.action[0][at], np.array(batch.action[1], object)[at]) == (first.id, f"do{first.id}")
        assert np.array_equal(batch.reward[at], self.scale * sum(gamma**i * row.reward for i, row in enumerate(window)))
        assert batch.discount[at] == np.float32(0 if last.terminated or padding else gamma ** len(window))
        assert batch.reward.dtype == batch.discount.dtype == np.float32
        assert (batch.terminated[at], batch.truncated[at]) == (last.terminated, last.truncated)
        assert (batch.steps[at], batch.env_id[at]) == (0 if padding else len(window), first.env)
        assert dict_at(batch.extras, at) == first.extras
        for columns, info in ((batch.info, first.info), (batch.next_info, last.next_info)):
            assert dict_at(columns, at) == self.kept(info)

    def kept(self, info):
        return {key: value for key, value in info.items() if self.info_keys == "all" or key in self.info_keys}
