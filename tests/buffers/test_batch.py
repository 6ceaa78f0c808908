"""Picking rows of a batch, mapping over it, and passing it to other libraries."""

import dataclasses

import numpy as np
import pytest
from gymnasium import spaces

from tests.buffers.support import POINT, assert_same, points, step
from tests.support import run_script
from vecenv import Batch, ReplayBuffer

SPACE = spaces.Dict(at=POINT, pair=spaces.Tuple((spaces.Text(4), spaces.Discrete(99))))


@pytest.fixture
def buffer():
    def obs(t):
        return {"at": points(t, [0]), "pair": ((f"t{t}",), [t])}

    buffer = ReplayBuffer(9, SPACE, spaces.Discrete(99), info_keys="all", seed=0)
    for t in range(6):
        _, action, reward, _, *flags = step(t, terminated=t == 3)
        buffer.add(obs(t), action, reward, obs(t + 1), *flags, info={"a": {"b": [f"i{t}"]}}, extras={"h": [[t, t]]})
    return buffer


@pytest.mark.parametrize("index", [slice(1, 3), slice(None, None, -2), [4, 0, 4], [], np.arange(6) % 2 == 0, range(2)])
def test_rows_are_those_that_get_would_give(buffer, index):
    ids = buffer.ids()[index]
    picked = buffer.get(buffer.ids())[index]
    assert_same(picked, buffer.get(ids))
    assert len(picked) == len(ids)


def test_one_row_loses_the_axis(buffer):
    row = buffer.get(buffer.ids())[2]
    assert (row.obs["pair"], row.reward, row.info["a"]["b"], row.extras["h"].tolist()) == (("t2", 2), 2, "i2", [2, 2])


def test_sequences_take_an_index_for_time(buffer):
    batch = buffer.sample_sequences(2, 3, burn_in=1)  # as many rows as the Tuple space has members
    later, real = batch[:, 1:], batch[batch.mask]
    assert later.step_id.tolist() == batch.step_id[:, 1:].tolist() and later.id.tolist() == batch.id.tolist()
    assert later.obs["pair"][0] == tuple(row[1:] for row in batch.obs["pair"][0])
    assert_same(real.obs, buffer.get(batch.step_id[batch.mask]).obs)
    assert real.id.tolist() == batch.id.repeat(batch.mask.sum(axis=1)).tolist()
    assert_same(Batch.concatenate([batch[:1], batch[1:]]), batch)


def test_a_batch_built_by_hand():
    batch = Batch(("a", "b", "c"), ([1, 2, 3], [4, 5, 6]), [0, 1, 2], ("b", "c", "d"), [0, 0, 1], [0, 0, 0])[1:]
    assert batch.obs == ("b", "c") and batch.action[1].tolist() == [5, 6] and batch.weight is None


@pytest.mark.parametrize("index", ["obs", (0, 1), None, ...])
def test_other_indices_are_refused(buffer, index):
    with pytest.raises(TypeError, match="takes a slice, a mask or indices"):
        buffer.sample(3)[index]


def test_map_reaches_every_numeric_array_and_as_dict_every_field(buffer):
    batch = buffer.get([1, 2])
    mapped = batch.map(lambda array: array.tolist())
    assert mapped.obs == {"at": [[0, 1], [0, 2]], "pair": (("t1", "t2"), [1, 2])} and mapped.mask is None
    assert mapped.info["a"]["b"] is batch.info["a"]["b"] and mapped.info["a"]["_b"] == [True, True]
    assert_same(Batch(**batch.as_dict()), batch)
    assert list(vars(batch)) == [each.name for each in dataclasses.fields(Batch)]
    assert "mask" not in batch.as_dict() and batch.as_dict()["reward"] is batch.reward


USES = {
    "jax": """
        doubled = jax.jit(lambda batch: jax.tree.map(lambda x: 2 * x, batch[1:]))(batch.map(jax.numpy.asarray))
        assert jax.jit(vecenv.Normalizer(space))(batch.obs).tolist() == batch.obs.tolist()
    """,
    "torch": """
        from torch.utils import _pytree
        doubled = _pytree.tree_map(lambda x: 2 * x, batch.to_torch()[torch.arange(3) > 0])
        assert _pytree.keystr(_pytree.tree_flatten_with_path(batch)[0][0][0]) == ".obs"
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("library", USES)
@pytest.mark.parametrize("early", [False, True])
def test_a_batch_is_a_pytree_whichever_is_imported_first(tmp_path, library, early):
    pytest.importorskip(library)
    source = f"""
        {f"import {library}" if early else ""}
        import importlib.util, vecenv
        from tests.buffers.support import POINT as space, filled
        batch = filled(3).get([0, 1, 2])
        assert importlib.util.find_spec("{library}") and ("{library}" in sys.modules) == {early}
        import {library}
        {USES[library]}
        print(type(doubled).__name__, doubled.reward.tolist(), doubled.mask, type({library}.__loader__).__name__)
    """
    assert run_script(tmp_path, source) == "Batch [2.0, 4.0] None SourceFileLoader\n"


@pytest.mark.parametrize("method", ["sample_sequences", "sample_timesteps"])
def test_one_sequence_is_indexed_by_time_and_keeps_its_id(buffer, method):
    batch = getattr(buffer, method)(3, 4)
    assert_same(batch[2][1:].as_dict(), batch[2, 1:].as_dict())
    assert batch[2][1:].id == batch.id[2]


def test_transitions_on_two_axes_have_an_id_for_each():
    buffer = ReplayBuffer(9, POINT, spaces.Discrete(99))
    for t in range(6):
        buffer.add(*step(t))
    grid = buffer.get(buffer.ids())[np.arange(6).reshape(2, 3)]
    assert_same(grid[:, 1], buffer.get([1, 4]))


@pytest.mark.slow
def test_a_programs_own_registration_stands(tmp_path):
    pytest.importorskip("jax")
    source = """
        import jax, vecenv
        from tests.buffers.support import filled
        jax.tree_util.register_pytree_node(vecenv.Batch, lambda batch: ([batch.reward], None), lambda _, parts: parts)
        print(len(jax.tree.leaves(filled(3).get([0, 1]))))
    """
    assert run_script(tmp_path, source) == "1\n"
