"""Keys of infos and extras that come and go."""

import pickle

import pytest

from tests.buffers.support import CHOICE, POINT, points, step
from vecenv import ReplayBuffer, RolloutBuffer
from vecenv.data import infos


@pytest.mark.parametrize("kind", ["add", "writer", "rollout"])
def test_keys_that_are_gone_cost_nothing(kind):
    def tree(t):
        return {f"object_{t}": [t], "seen": {f"at_{t}": {"x": [t]}}}

    buffer = RolloutBuffer(POINT, CHOICE, info_keys="all")
    if kind != "rollout":
        buffer = ReplayBuffer(5, POINT, CHOICE, info_keys="all")
    writer, sizes = buffer.writer(), []
    writer.start(points(0, [0]), info=tree(0))
    for t in range(300):
        if kind == "rollout" and t % 5 == 0:
            buffer.clear()
        if kind == "add":
            buffer.add(*step(t), info=tree(t), next_info=tree(t + 1), extras=tree(t))
        else:
            writer.append(*step(t)[1:], next_info=tree(t + 1), extras=tree(t))
        sizes.append(buffer.nbytes)
        if t % 23 == 0:
            each = buffer if kind == "rollout" else pickle.loads(pickle.dumps(buffer))
            batch = each.get(each.ids())
            for row, own in enumerate(batch.action.tolist()):
                for columns, u in ((batch.info, own), (batch.next_info, own + 1), (batch.extras, own)):
                    assert infos.row(columns, row) == {f"object_{u}": u, "seen": {f"at_{u}": {"x": u}}}
    assert max(sizes[200:]) < 1.1 * max(sizes[:100])


def test_a_key_that_is_only_rare_stays_in_batches():
    buffer = ReplayBuffer(2, POINT, CHOICE)
    for t in range(9):
        buffer.add(*step(t), extras={f"once_{t}": [t]})
    assert buffer.sample(1).extras["_once_0"].tolist() == [False]
