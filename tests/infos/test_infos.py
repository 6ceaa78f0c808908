import itertools
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.envs import Scripted, counters
from tests.support import MODES, assert_same
from vecenv.data import infos
from vecenv.data.infos.tables import Tabulator
from vecenv.data.layout import object_array
from vecenv.data.packing import pack_for_parent

VALUES = st.recursive(
    st.sampled_from(
        [1, -7, 0.7, True, None, "text", 2**63, 2**70, 2**53 + 1, [1, [2]], (3,), np.float32(0.1), np.uint8(200),
         np.bool_(True), np.uint64(2**64 - 1), np.int8(-3), np.arange(2), np.arange(3), np.ones(2, np.float16),
         np.array(5), np.array(["a", "b"])]
    ),
    lambda inner: st.dictionaries(st.sampled_from(["a", "b", 3]), inner),
    max_leaves=4,
)  # fmt: skip


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


@settings(max_examples=400)
@given(st.lists(st.dictionaries(st.sampled_from(["x", "y"]), VALUES), min_size=1, max_size=5), st.integers(1, 4))
@pytest.mark.slow
def test_nothing_is_lost_however_envs_are_split(reported, size):
    def merged(size):
        pairs = list(enumerate(reported))
        packs = [infos.pack(pairs[at : at + size], pack_for_parent) for at in range(0, len(pairs), size)]
        return infos.merge(packs, len(pairs))

    whole = merged(len(reported))
    assert_same(merged(size), whole)
    assert [plain(infos.row(whole, i)) for i in range(len(reported))] == list(map(plain, reported))


KEYS = ["x", "y", "", "_x", 3, "final_obs"]
NUMBERS = st.one_of(
    st.tuples(*[st.sampled_from(values)] * 6)
    for values in (
        [1, -(2**63), 2**63], [0.1, float("inf"), -0.0], [True, False], [np.bool_(True), np.bool_(False)],
        [np.float32(0.1), np.float32(1e-45), np.float32("nan")], [np.float64(0.1)], [np.int8(-3)], [np.int64(-7)],
        [np.uint64(2**64 - 1)], [np.float16(0.1)], [1, 0.5, np.int32(1)],
    )
)  # fmt: skip


@settings(max_examples=300)
@given(st.lists(st.dictionaries(st.sampled_from(KEYS), NUMBERS, min_size=1), min_size=1, max_size=3))
@pytest.mark.slow
def test_tables_give_what_packs_give(steps):
    groups = [(ids, Tabulator(ids)) for ids in (range(1), range(1, 4), range(4, 6))]
    for columns in steps:
        reported = [{key: column[i] for key, column in columns.items()} for i in range(6)]
        packs = [infos.pack([(i, reported[i]) for i in ids], pack_for_parent) for ids, _ in groups]
        tables = [maker.table(reported[ids.start : ids.stop]) for ids, maker in groups]
        mixed = [table or pack for table, pack in zip(tables, packs, strict=True)]
        assert_same(infos.merge(mixed, 6), infos.merge(packs, 6))
        assert repr(infos.split(mixed, 6)["each"]) == repr(reported)


def test_subsets_get_their_own_rows_by_either_way(build, backend):
    envs = build(backend, [Scripted] * 6)
    envs.set_attr("info", [{"n": i} for i in range(6)])
    assert Tabulator(range(6)).table_of_some([(0, {"n": 0}), (2, {"n": 2})])
    for ids in [[0, 2, 3, 5], [5, 3, 2, 0], [0, 3, 2, 5], [1, 4, 5], *map(list, itertools.permutations(range(6), 2))]:
        envs.reset()
        info = envs.step([0] * len(ids), env_ids=ids)[4]
        assert_same(info, {"n": np.int64(ids), "_n": np.ones(len(ids), bool)})


def test_infos_that_repeat_are_the_callers_own(build, backend):
    envs = build(backend, [Scripted] * 4)
    envs.set_attr("info", [{"n": i, "x": np.float32(i / 3)} for i in range(4)])
    assert Tabulator(range(4)).table(envs.get_attr("info"))
    everyone = np.ones(4, bool)
    expected = {"n": np.int64(range(4)), "_n": everyone, "x": np.float32(np.arange(4) / 3), "_x": everyone}
    for _ in range(3):
        info = envs.step(np.zeros(4, int))[4]
        assert_same(info, expected)
        info["n"][:], info["_n"][:] = 9, False
        assert info["_x"].all()


def test_columns_and_masks(build, backend):
    envs = build(backend, [Scripted] * 3)
    envs.set_attr("info", [{"n": 1, "d": {"s": "a"}, "r": np.ones(1)}, {"r": np.ones(2)}, {"n": 0.7, "d": {}}])
    some = np.array([True, False, True])
    expected = {
        "n": np.array([1, 0, 0.7]),
        "_n": some,
        "d": {"s": object_array(["a", None, None]), "_s": np.array([True, False, False])},
        "_d": some,
        "r": object_array([np.ones(1), np.ones(2), None]),
        "_r": np.array([True, True, False]),
    }
    assert_same(envs.step([0, 0, 0])[4], expected)
    assert envs.step([0, 0], env_ids=[2, 0])[4]["n"].tolist() == [0.7, 1]


def test_info_keys_are_dropped_in_the_worker(build, backend):
    envs = build(backend, counters([1, 1]), info_keys=["t"], autoreset_mode=MODES[1])
    envs.call("run", lambda env: env.info.update(lock=threading.Lock()))
    assert set(envs.reset()[1]) == {"t", "_t"}
    assert set(envs.step([0, 0])[4]["final_info"]) == {"t", "_t"}


def test_unpicklable_info_is_named(build, process_backend):
    envs = build(process_backend, counters([5, 5, 5]))
    envs.reset()
    envs.call_at([1], "run", lambda env: env.info.update(deep={"handle": threading.Lock()}))
    with pytest.raises(vecenv.EnvError, match=r"env 1, in step: info\['deep/handle'\].*info_keys"):
        envs.step([0, 0, 0])


def test_unpicklable_info_key_is_an_error_of_the_step(build):
    envs = build("shmem", counters([5]))
    envs.call("run", lambda env: env.info.update({threading.Lock(): 1}))
    with pytest.raises(vecenv.EnvError, match="env 0, in reset.*info key.*lock"):
        envs.reset()


def test_a_key_that_looks_like_a_mask_keeps_its_value(build):
    reported = [{"goal": 7, "_goal": False}, {"_goal": True}, {"goal": 8, "in": {"a": 1, "_a": False, "__a": True}}]
    envs = build("dummy", [Scripted] * 3)
    envs.set_attr("info", reported)
    info = envs.step([0] * 3)[4]
    assert info["_goal"].tolist() == [False, True, False] and info["_goal (mask)"].tolist() == [True, False, True]
    assert [infos.row(info, i) for i in range(3)] == reported


def test_recv_keeps_an_envs_own_env_id(build):
    envs = build("dummy", [Scripted] * 2)
    envs.set_attr("info", {"env_id": "kitchen"})
    envs.send([0], [1])
    info = envs.recv()[4]
    assert info["env_id"].tolist() == [1] and info["own_env_id"].tolist() == ["kitchen"]
