"""Tensors and narrow numbers of other libraries arrive as plain arrays of the same values."""

import numpy as np
import pytest

from tests.buffers.support import POINT, assert_same, step
from vecenv import Prioritized, ReplayBuffer
from vecenv.data.tensors import to_numpy

VALUES = [[0.5, -2], [3, 0]]


def torch_form(name):
    torch = pytest.importorskip("torch")
    learned = torch.tensor(VALUES, requires_grad=True) * 1
    forms = {"grad": learned, "rows": list(learned.bfloat16()), "negated": torch._neg_view(-learned)}
    return forms[name] if name in forms else learned.to(getattr(torch, name))


def narrow_form(name):
    array = np.array(VALUES, getattr(pytest.importorskip("ml_dtypes"), name.removeprefix("list of ")))
    return [list(row) for row in array] if name.startswith("list") else array


@pytest.mark.parametrize(
    ("form", "name"),
    [
        *(pytest.param(torch_form, name, marks=pytest.mark.slow) for name in ["grad", "rows", "negated", "bfloat16"]),
        pytest.param(torch_form, "float8_e5m2", marks=pytest.mark.slow),
        *((narrow_form, name) for name in ("bfloat16", "float8_e5m2", "float8_e4m3fn", "list of bfloat16")),
    ],
)
def test_every_way_into_a_buffer(form, name):
    value, expected = form(name), np.float32(VALUES)
    assert_same(np.asarray(to_numpy(value)), expected)
    buffer, flags = ReplayBuffer(2, POINT, POINT, info_keys="all", sampler=Prioritized()), step(0, (0, 1))[4:]
    buffer.add(value, value, value[0], value, *flags, info={"x": value}, extras={"x": {"y": value}}, priority=value[1])
    batch = buffer.get([0, 1])
    assert_same([batch.obs, batch.action, batch.next_obs, batch.info["x"], batch.extras["x"]["y"]], [expected] * 5)
    assert_same([batch.reward, buffer.state_dict()["arrays"]["rows/priority"]], [expected[0], np.float64(VALUES[1])])


def test_narrow_integers_stay_integers():
    assert_same(to_numpy(np.array([-8, 7], pytest.importorskip("ml_dtypes").int4)), np.int8([-8, 7]))


@pytest.mark.parametrize("value", [np.zeros(2, "f2"), np.zeros(2, "i4,f4"), [1, [2.5, "a"]], (np.ones(2),), {}, None])
def test_anything_else_is_left_alone(value):
    assert to_numpy(value) is value
