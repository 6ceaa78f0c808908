"""Every option with every other, and every way of reading: a buffer and a naive list must agree."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule, run_state_machine_as_test

from tests.buffers.machine import BufferMachine, leaves_at, randoms, ranges
from tests.buffers.model import ACTIONS, ARRAYS, OBSERVATIONS, columns_of, dict_at
from tests.buffers.support import assert_same
from vecenv import Hindsight, NotEnoughData, ReplayBuffer

has_rows = precondition(lambda self: self.model.stored)


class Machine(BufferMachine):
    def drawn(self, draw, candidates, length, rows_needed=1, **asked):
        """Two draws from among `candidates`; None if, as it should, that is refused."""
        if rows_needed > self.buffer.capacity:
            with pytest.raises(ValueError, match="can ever hold"):
                draw()
            assert not candidates
            return None
        possible = sum(map(self.model.draws_left, candidates)) >= 2
        assert self.buffer.can_sample(2, length=length if asked else None, **asked) == possible
        if not possible:
            with pytest.raises(NotEnoughData):
                draw()
            return None
        self.count_draws(batch := draw(), candidates, 2 * length)
        return batch

    @has_rows
    @rule(
        length=st.sampled_from([1, 2, 4, 40]),
        burn_in=st.integers(0, 3),
        cross=st.booleans(),
        padding=st.sampled_from(["zero", "edge", "none"]),
        within=ranges,
    )
    def sample_sequences(self, length, burn_in, cross, padding, within):
        def padded(anchor):
            before, after = self.model.around(anchor, cross)
            return ([None] * burn_in + before)[len(before) :] + (after + [None] * length)[:length]

        candidates = [row for row in self.model.stored[within or slice(None)] if padding != "none" or all(padded(row))]
        options = {"burn_in": burn_in, "cross_episodes": cross, "padding": padding, "sample_range": within}
        needed = burn_in + length if padding == "none" else 1
        batch = self.drawn(
            lambda: self.buffer.sample_sequences(2, length, **options), candidates, length, needed, **options
        )
        for i, anchor in enumerate(() if batch is None else batch.id):
            rows = padded(self.model.rows[anchor])
            assert batch.step_id[i].tolist() == [row.id if row else -1 for row in rows]
            assert batch.mask[i].tolist() == [bool(row) for row in rows]
            assert batch.learn_mask[i].tolist() == [bool(row) and t >= burn_in for t, row in enumerate(rows)]
            assert batch.first[i].tolist() == [bool(row and row.first) for row in rows]
            real = [row for row in rows if row]
            for t, row in enumerate(rows):
                if row or padding == "edge":
                    self.check_window(batch, (i, t), [row or real[0 if t < burn_in else -1]], 0.99, padding=not row)
                else:
                    self.check_zeros(batch, (i, t))

    def check_zeros(self, batch, at):
        for obs in (leaves_at(batch.obs, at), leaves_at(batch.next_obs, at)):
            assert obs["mission"] is None and not any(map(np.any, (*map(obs.get, ARRAYS), *obs["cameras"].values())))
        columns = batch.action[0], batch.reward, batch.discount, batch.terminated, batch.truncated, batch.steps
        assert not any(np.any(column[at]) for column in columns)
        assert dict_at(batch.info, at) == dict_at(batch.next_info, at) == dict_at(batch.extras, at) == {}

    @has_rows
    @rule(length=st.sampled_from([1, 2, 3, 5, 9]), within=ranges)
    def sample_timesteps(self, length, within):
        candidates = [
            row for row in self.model.stored[within or slice(None)] if self.model.timesteps(row)[length - 1 :]
        ]
        steps = self.drawn(
            lambda: self.buffer.sample_timesteps(2, length, sample_range=within),
            candidates,
            length,
            length / 2,
            sample_range=within,
        )
        for i, anchor in enumerate(() if steps is None else steps.id):
            assert steps.first.shape == (2, length) and steps.reward.dtype == np.float32
            for t, (row, last, reward) in enumerate(self.model.timesteps(self.model.rows[anchor])[:length]):
                entry = steps[i, t]
                assert_same(entry.obs, (row.next_obs if last else row.obs).value())
                assert entry.action == ((0, None) if last else (row.id, f"do{row.id}"))
                assert np.array_equal(entry.reward, reward * self.scale)
                assert (entry.first, entry.last) == (row.first and not last, last)
                assert (entry.terminal, entry.step_id) == (last and row.terminated, -1 if last else row.id)
                assert dict_at(steps.extras, (i, t)) == ({} if last else row.extras) and entry.env_id == row.env
                assert dict_at(steps.info, (i, t)) == self.kept(row.next_info if last else row.info)

    @has_rows
    @rule(rng=randoms)
    def update_extras(self, rng):
        ids = rng.integers(self.model.oldest - 2, len(self.model.rows), 6).clip(-1)
        updates = [self.some_info(rng) for _ in ids]

        def folded(tree):
            return {key: folded(x) if isinstance(x, dict) else x.reshape(2, 3) for key, x in tree.items()}

        self.buffer.update_extras(ids.reshape(2, 3), folded(columns_of(updates)))
        for row_id, update in zip(ids, updates, strict=True):
            if row_id >= self.model.oldest:
                self.model.rows[row_id].extras |= update

    @has_rows
    @rule(strategy=st.sampled_from(["future", "final", "episode"]), n_step=st.sampled_from([1, 4]), ends=st.booleans())
    def sample_with_hindsight(self, strategy, n_step, ends):
        def reward_fn(achieved, desired, info):
            calls.append(None)
            return np.multiply.outer(achieved[:, 0] - 2 * desired[:, 0] + info.get("serial", 0), self.scale)

        def relabelled(row, goal):
            reached = row.next_obs.frames[-1]
            terminated = reached == goal or reached % 7 == 0 if ends else row.terminated
            reward = reached - 2 * goal + self.kept(row.next_info).get("serial", 0)
            seen = {"obs": replace(row.obs, goal=goal), "next_obs": replace(row.next_obs, goal=goal)}
            return replace(row, terminated=terminated, new_reward=reward, **seen)

        calls, terminated_fn = [], (lambda got, goal, _: (got == goal) | (got % 7 == 0)) if ends else None
        her = Hindsight(reward_fn, terminated_fn, strategy, 0.7)
        batch = self.drawn(lambda: self.buffer.sample(2, n_step=n_step, gamma=0.5, hindsight=her), self.model.stored, 1)
        for i, row_id in enumerate(() if batch is None else batch.id):
            before, after = self.model.around(self.model.rows[row_id])
            window, goal = after[:n_step], int(batch.obs["desired_goal"][i, 0])
            if batch.relabelled[i]:
                sources = {"future": after, "final": after[-1:], "episode": before + after}[strategy]
                assert goal in [row.next_obs.frames[-1] for row in sources]
                window = [relabelled(row, goal) for row in window]
                window = window[: next((t + 1 for t, row in enumerate(window) if row.terminated), None)]
            self.check_window(batch, (i,), window, 0.5)
            assert len(calls) == batch.relabelled.any()

    @has_rows
    @rule(capacity=st.sampled_from([5, 100]))
    def move(self, capacity):
        other = ReplayBuffer(capacity, OBSERVATIONS, ACTIONS, **self.rows_are)
        other.extend(self.buffer.get(self.buffer.ids()))
        batch, shift = other.get(other.ids(), n_step=100, gamma=0.5), self.model.oldest
        batch.id += shift
        self.check_windows(batch, 100, 0.5)
        whole = [[row.id - shift for row in rows] for rows in self.model.episodes() if rows[0].id >= batch.id[0]]
        assert [ids.tolist() for ids in other.episodes()] == whole


@pytest.mark.parametrize("examples", [15, pytest.param(70, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_buffer_agrees_with_a_list(examples):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "frame_stack=")
        run_state_machine_as_test(Machine, settings=settings(max_examples=examples, stateful_step_count=40))
