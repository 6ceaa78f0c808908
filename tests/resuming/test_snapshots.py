import collections
import dataclasses
import enum
import itertools
import random
import subprocess
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from tests.resuming.envs import carried
from vecenv.data import codec
from vecenv.resume.snapshots import Tracker

Pair = collections.namedtuple("Pair", "left right")
LEVELS = [[1], [2]]


class Colour(enum.Enum):
    RED, BLUE = 1, 2


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def outline(tracker):
    """All that it holds, but for the seed that a generator began with."""
    nodes = tracker.take()["nodes"]
    return codec.encode([[*node[:3], node[3][0] if node[0] == "generator" else node[3], *node[4:6]] for node in nodes])


def moved(make, change, **options):
    """An object that was changed, and a new one that was given its snapshot by way of a file."""
    first, second = make(), make()
    ours, theirs = Tracker({"it": first}), Tracker({"it": second})
    change(first)
    snapshot = codec.decode(carried(codec.encode(ours.take())), allow_pickle=False)
    assert snapshot["unsaved"] == [] and theirs.restore(snapshot, **options) == []
    assert outline(theirs) == outline(ours)
    return first, second


@pytest.mark.parametrize(
    "value",
    [
        {(1, 2): [Point(3)], Point(4): {5}},
        collections.Counter("abb"),
        collections.defaultdict(list, a=[1]),
        collections.OrderedDict(b=1, a=2),
        collections.deque([1, (2, [3])], maxlen=4),
        Pair([1], Pair(2, frozenset({Colour.BLUE}))),
        SimpleNamespace(a=range(3), b=np.float32(2), c=bytearray(b"x"), d=np.dtype("i2")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_new_is_made_again(value):
    _, second = moved(Holder, lambda it: vars(it).update(value=value))
    assert second.value == value and repr(second.value) == repr(value) and second.value is not value


def test_generators_go_on():
    def change(it):
        it.new = [np.random.Generator(np.random.Philox(1)), np.random.RandomState(2), random.Random(3)]
        for one in (it.old, *it.new):
            one.random()

    first, second = moved(lambda: Holder(old=np.random.default_rng()), change)
    assert [one.random() for one in (first.old, *first.new)] == [one.random() for one in (second.old, *second.new)]


def test_sharing_cycles_and_views_are_kept_and_constants_are_not_written_to():
    def change(it):
        it.level, it.state = LEVELS[1], np.arange(6.0)
        it.tail, it.also, it.me = it.state[4:], it.state, it
        del it.gone

    _, second = moved(lambda: Holder(level=LEVELS[0], gone=1), change)
    second.state += 1
    assert second.tail.tolist() == [5, 6] and second.also is second.state and second.me is second
    assert LEVELS == [[1], [2]] and second.level == [2] and not hasattr(second, "gone")


@pytest.mark.slow
def test_there_is_no_limit_to_depth():
    def change(it):
        for depth in range(3000):
            it.next = Holder(next=it.next, depth=depth)

    node = moved(lambda: Holder(next=None), change)[1].next
    for _ in range(2999):
        node = node.next
    assert node.depth == 0


def test_a_closure_is_covered():
    def make():
        total = 0

        def count():
            nonlocal total
            total += 1
            return total

        return count

    assert moved(make, lambda count: [count(), count()])[1]() == 3


def test_a_net_and_its_optimiser_train_on():
    torch = pytest.importorskip("torch")

    def make():
        net = torch.nn.Linear(2, 1)
        return Holder(net=net, optimiser=torch.optim.Adam(net.parameters()), memory={})

    def train(it):
        it.net(torch.ones(2)).sum().backward()
        it.optimiser.step()
        it.memory["shape"] = it.net.weight.shape
        it.memory["h"] = it.memory.get("h", torch.zeros(2, dtype=torch.bfloat16)) + 1

    first, second = moved(make, train)
    train(first), train(second)
    assert torch.equal(first.net.weight, second.net.weight) and torch.equal(first.memory["h"], second.memory["h"])


def test_what_cannot_be_covered_is_named_and_the_rest_comes_back():
    def make():
        return Holder(lock=threading.Lock(), parts={"ids": itertools.count(), "n": 0}, call=len)

    first, second = make(), make()
    tracker = Tracker({"it": first})
    first.parts["n"], first.call = 5, lambda: 0
    assert sorted(tracker.take()["unsaved"]) == ["it.call", "it.parts['ids']"]
    assert Tracker({"it": second}).restore(tracker.take()) == ["it.call"]
    assert second.parts["n"] == 5 and second.call is len


@pytest.mark.parametrize("settings", [True, False])
def test_text_that_never_changed_stays_the_receivers(settings):
    first, second = Holder(path="old", scale=1, mode="a"), Holder(path="new", scale=2, mode="a")
    tracker = Tracker({"it": first})
    first.mode = "b"
    Tracker({"it": second}).restore(tracker.take(), settings=settings)
    assert vars(second) == {"path": "new", "scale": 1 if settings else 2, "mode": "b"}


def test_a_large_array_that_never_changed_is_only_compared():
    snapshot = Tracker({"it": Holder(data=np.zeros(1 << 20))}).take()
    assert len(str(codec.encode(snapshot))) < 1000
    assert Tracker({"it": Holder(data=np.zeros(1 << 20))}).restore(snapshot) == []
    assert Tracker({"it": Holder(data=np.ones(1 << 20))}).restore(snapshot) == ["it.data"]


@pytest.mark.parametrize("name", [f"{subprocess.__name__}:Popen", "antigravity:Thing", "builtins:type"])
def test_a_snapshot_cannot_name_any_class(name):
    first, second = Holder(), Holder()
    tracker = Tracker({"it": first})
    first.part = Holder()
    snapshot = tracker.take()
    snapshot["nodes"][1][1] = name
    assert Tracker({"it": second}).restore(snapshot) == ["it.part"] and not vars(second)


def test_torchs_sizes_and_a_state_dicts_versions_need_no_pickle():
    torch = pytest.importorskip("torch")
    weights, size = torch.nn.BatchNorm1d(2).state_dict(), torch.Size([2, 3])
    assert repr(moved(Holder, lambda it: vars(it).update(size=size))[1].size) == repr(size)
    loaded = codec.decode(carried(codec.encode([weights, size])), allow_pickle=False)
    assert loaded[0]._metadata == weights._metadata and repr(loaded[1]) == repr(size)
