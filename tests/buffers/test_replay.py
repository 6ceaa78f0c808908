"""Adding and reading: the documented cases, what is refused, and what survives."""

import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.buffers.support import CHOICE, POINT, assert_same, filled, points, step, steps
from vecenv import Batch, NotEnoughData, Prioritized, RateLimiter, ReplayBuffer, SpaceMismatch

VARIABLE = spaces.Dict(
    text=spaces.Text(8),
    sequence=spaces.Sequence(spaces.Discrete(5)),
    stacked=spaces.Sequence(POINT, stack=True),
    graph=spaces.Graph(POINT, spaces.Discrete(3)),
    either=spaces.OneOf([spaces.Discrete(2), POINT]),
    fixed=spaces.Tuple([spaces.Box(0, 1, (), np.float16), spaces.MultiBinary([2, 2]), spaces.Discrete(3, start=-1)]),
)


def test_n_step_windows_by_hand():
    buffer = ReplayBuffer(10, POINT, CHOICE)
    for t in range(1, 8):
        buffer.add(*step(t, terminated=t == 3, truncated=t == 5))
    batch = buffer.get(buffer.ids(), n_step=3, gamma=0.5)
    assert batch.steps.tolist() == [3, 2, 1, 2, 1, 2, 1]
    assert batch.reward.tolist() == [1 + 1 + 0.75, 2 + 1.5, 3, 4 + 2.5, 5, 6 + 3.5, 7]
    assert batch.discount.tolist() == [0, 0, 0, 0.25, 0.5, 0.25, 0.5]
    assert batch.next_obs[:, 1].tolist() == [4, 4, 4, 6, 6, 8, 8]
    assert buffer.get([0], n_step=10**9).steps.tolist() == [3]


def test_continuity_is_judged_by_bytes():
    buffer = ReplayBuffer(10, POINT, CHOICE)
    for obs, next_obs in ((1, np.nan), (np.nan, 0.0), (-0.0, 2)):
        buffer.add(points(obs, [0]), [0], [0], points(next_obs, [0]), [False], [False])
    batch = buffer.get(buffer.ids(), n_step=3)
    assert batch.steps.tolist() == [2, 1, 1]
    assert np.signbit(batch.obs[2, 1])


@pytest.mark.parametrize("capacity", [1, 3, 64, 1000])
def test_a_real_env_through_a_writer(capacity):
    envs = gymnasium.make_vec("CartPole-v1", 5, "sync", vector_kwargs={"autoreset_mode": "Disabled"})
    buffer = ReplayBuffer(capacity, envs.single_observation_space, envs.single_action_space)
    writer, expected = buffer.writer(), []
    obs, _ = envs.reset(seed=0)
    writer.start(obs)
    for t in range(900):
        action = np.full(5, t // 3 % 2, np.int64)
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        writer.append(action, reward, next_obs, terminated, truncated)
        expected += zip(obs, action, reward.astype(np.float32), next_obs, terminated, truncated, strict=True)
        obs = next_obs
        if terminated.any():
            obs, _ = envs.reset(options={"reset_mask": terminated.copy()})
            writer.start(obs[terminated], env_ids=np.flatnonzero(terminated))
    batch = buffer.get(buffer.ids())
    found = batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated, batch.truncated
    assert_same(found, tuple(map(np.array, zip(*expected[-capacity:], strict=True))))


@settings(max_examples=50)
@given(st.integers(0, 2**32), st.sampled_from([1, 13, 40, 200]))
@pytest.mark.slow
def test_the_short_cut_writes_what_the_general_path_does(seed, capacity):
    """Lists take the general path, which the state machine checks."""
    buffers = [ReplayBuffer(capacity, POINT, CHOICE, seed=0) for _ in range(2)]
    for buffer, form in zip(buffers, (np.asarray, np.ndarray.tolist), strict=True):
        rng, writer = np.random.default_rng(seed), buffer.writer()
        writer.start(points(0, range(4)))
        for t in range(40):
            envs = rng.permutation(4)[: rng.integers(1, 5)] if t % 8 > 4 else np.arange(4)
            terminated, truncated, cut = rng.random((3, len(envs))) < 0.04
            arguments = (*step(t, envs)[1:4], terminated, truncated)
            extras = {"late": envs} if t == 37 else None
            writer.append(*map(form, arguments), env_ids=envs if t % 8 > 4 else None, extras=extras)
            restarting = envs[terminated | truncated | cut]
            writer.start(points(-t, restarting), env_ids=restarting)
            buffer.version += t % 9 == 0
            buffer.sample(2, n_step=2)
    assert_same(buffers[0].state_dict(), buffers[1].state_dict())


def test_spaces_of_no_fixed_size_are_stored_and_continued():
    VARIABLE.seed(0)
    values = [VARIABLE.sample() for _ in range(6)]
    batches = [vecenv.data.layout.Layout(VARIABLE).stack([value]) for value in values]
    buffer = ReplayBuffer(4, VARIABLE, VARIABLE)
    for t in range(5):
        buffer.add(batches[t], batches[t], [0], batches[t + 1], [False], [False])
    for row in buffer.ids():
        batch = buffer.get([row], n_step=2)
        assert_same((batch.obs, batch.action, batch.next_obs), (batches[row], batches[row], batches[min(row + 2, 5)]))


def test_nothing_is_kept_or_returned_by_reference():
    space = spaces.Dict(point=POINT, items=spaces.Sequence(POINT, stack=True))
    buffer = ReplayBuffer(4, space, space, info_keys="all")
    value = {"point": np.ones((1, 2), np.float32), "items": (np.ones((3, 2), np.float32),)}
    info, reward = {"lists": [[1, [2]]], "n": np.ones(1)}, np.ones(1)
    buffer.add(value, value, reward, value, [False], [False], info=info, extras=info)
    for _ in range(2):
        for each in (value, *([batch.obs, batch.action, batch.next_obs] if (batch := buffer.get([0])) else [])):
            assert each is value or (each["point"].min(), each["items"][0].min()) == (1, 1)
            each["point"][:] = each["items"][0][:] = 0
        for each in (batch.info, batch.extras):
            assert (each["lists"][0], each["n"][0], batch.reward[0]) == ([1, [2]], 1, 1)
        for each in (info, batch.info, batch.extras):
            each["lists"][0][1].append(3)
            each["n"][:] = 0
        reward[:] = batch.reward[:] = 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"obs": np.zeros((2, 1))}, SpaceMismatch, r"the obs .* shape \(2, 2\), found shape \(2, 1\)"),
        ({"next_obs": np.zeros((3, 2), np.float32)}, SpaceMismatch, "the next_obs"),
        ({"action": np.array([0.5, 1])}, SpaceMismatch, "the action .* dtype int64"),
        ({"reward": np.zeros((2, 1))}, SpaceMismatch, "the reward"),
        ({"reward": np.array([0, -4e38])}, SpaceMismatch, r"the reward .* fit float32, found one of size 4e\+38"),
        ({"reward": []}, SpaceMismatch, "the next_obs .* no rows, as no env or reward was given, found 2"),
        ({"env_ids": []}, SpaceMismatch, "the next_obs .* no rows"),
        ({"reward": 1.0}, SpaceMismatch, "one row per env"),
        ({"terminated": False}, SpaceMismatch, "the terminated flag"),
        ({"truncated": np.array([0, 2])}, SpaceMismatch, "the truncated flag"),
        ({"env_ids": np.array([1, 1])}, ValueError, "at most once"),
        ({"env_ids": np.array([0, -1])}, ValueError, "0 or more"),
        ({"env_ids": np.array([True, False])}, TypeError, "flatnonzero"),
        ({"info": [{}, {}]}, TypeError, "info must be a dict"),
        ({"next_info": {"a": [1, 2, 3]}}, ValueError, r"next_info\['a'\] must have one row for each of the 2"),
        ({"info": {"a": [1, 2], "_a": [1, 2]}}, ValueError, "is the mask of 'a'"),
        ({"extras": {"new": [1, 2], "h": np.zeros((2, 4))}}, ValueError, r"extras\['h'\] has shape \(4,\)"),
        ({"priority": [1, np.nan]}, ValueError, "row 1 is nan"),
        ({"priority": [1, 2, 3]}, ValueError, "priority must have one number for each of the 2"),
    ],
)
def test_a_refused_add_changes_nothing(change, error, message):
    buffer = ReplayBuffer(3, POINT, CHOICE, info_keys="all", sampler=Prioritized())
    for t in range(2):
        buffer.add(*step(t, (0, 1)), extras={"h": np.zeros((2, 3))})
    before = buffer.state_dict()
    arguments = dict(
        zip(("obs", "action", "reward", "next_obs", "terminated", "truncated"), step(2, (0, 1)), strict=True)
    )
    with pytest.raises(error, match=message):
        buffer.add(**arguments | change)
    assert_same(buffer.state_dict(), before)
    buffer.add(**arguments)
    assert buffer.get([3], n_step=2).steps.tolist() == [2]


def test_append_needs_a_start():
    buffer = ReplayBuffer(9, POINT, CHOICE)
    writer = buffer.writer()
    writer.start(points(0, (0, 1, 2)))
    writer.append(*step(0, [1], truncated=True)[1:], env_ids=[1])
    writer.cut([2])
    with pytest.raises(RuntimeError, match=r"envs 1, 2, 3: call writer\.start"):
        writer.append(*step(1, range(4))[1:])
    assert writer.append(*step(0)[1:]).tolist() == [1]


@pytest.mark.parametrize("options", [{}, {"on_evict": print}])
def test_a_writer_keeps_every_reward_that_float32_can_hold_and_refuses_the_rest(options):
    buffer = ReplayBuffer(99, POINT, CHOICE, **options)
    writer, (_, action, _, *rest) = buffer.writer(), step(0, (0, 1, 2))
    writer.start(points(0, (0, 1, 2)))
    rewards = np.array([[1, 2, 3], [0, 3.4e38, -3.4e38], [np.inf, np.nan, 1e-300]])
    for reward in rewards:
        writer.append(action, reward, *rest)
        for large in ([0, 3.5e38, 0], [np.nan, 0, -1e300]):
            with pytest.raises(SpaceMismatch, match=r"the reward .* values that fit float32"):
                writer.append(action, np.array(large), *rest)
    assert_same(buffer.get(buffer.ids()).reward, rewards.astype(np.float32).ravel())


def test_a_writer_does_not_drop_rows_that_name_no_env():
    writer = filled(3).writer()
    with pytest.raises(SpaceMismatch, match=r"the obs .* no rows"):
        writer.start(points(0, [0]), env_ids=[])
    with pytest.raises(SpaceMismatch, match=r"the next_obs .* no rows"):
        writer.append(*step(0)[1:], env_ids=[])


@pytest.mark.parametrize("how", ["cleared", "evicted", "loaded", "loaded twice", "told"])
def test_the_tail_of_an_episode_is_not_a_whole_one(how):
    buffer = filled(2, capacity=5 if how == "evicted" else 9)
    if how == "cleared":
        buffer.clear()
    for _ in range({"loaded": 1, "loaded twice": 2}.get(how, 0)):
        buffer = pickle.loads(pickle.dumps(buffer))
    if how == "told":
        writer = buffer.writer()
        writer.start(points(2, [0]), mid_episode=[True])
        writer.append(*step(2)[1:])
        writer.append(*step(3, terminated=True)[1:])
        buffer.add(*step(4))
    else:
        for t in range(2, 5):
            buffer.add(*step(t, terminated=t == 3))
    buffer.add(*step(5, truncated=True))
    for each in (buffer, pickle.loads(pickle.dumps(buffer))):
        assert {tuple(episode.id) for episode in each.sample_episodes(30)} == {(4, 5)}
    if how not in ("cleared", "evicted"):
        assert buffer.get([1, 2], n_step=9).steps.tolist() == [1, 2]


def test_no_rows_is_no_change():
    buffer = filled(3)
    buffer.writer().start(np.zeros((0, 2)), env_ids=[])
    assert len(buffer.add(*step(0, ()))) == len(buffer.writer().append(*step(0, ())[1:])) == 0
    assert buffer.get([], n_step=3).obs.shape == (0, 2)
    assert len(buffer.extend(buffer.get([]))) == 0 and len(buffer) == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity": 1e6}, TypeError, "capacity must be an integer"),
        ({"capacity": 0}, ValueError, "capacity must be at least 1"),
        ({"action_space": 4}, TypeError, "action_space must be one env's"),
        ({"sampler": "prioritized"}, TypeError, "sampler must be"),
        ({"frame_stack": 4}, ValueError, r"4 frames on axis 0, but the observation has shape \(2,\)"),
        ({"frame_stack": {"eye": 2}}, ValueError, "frame_stack names 'eye'"),
        ({"compress": "zstd"}, TypeError, "compress must be True or False"),
        ({"directory": True}, TypeError, "directory must be a path"),
        ({"info_keys": "lives"}, ValueError, "info_keys must be"),
        ({"max_uses": 0}, ValueError, "max_uses"),
        ({"max_staleness": -1}, ValueError, "max_staleness"),
        ({"on_evict": []}, TypeError, "on_evict"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"limiter": 4}, TypeError, "limiter must be"),
        ({"limiter": RateLimiter(min_size=11)}, ValueError, "min_size=11 is more than capacity=10"),
        ({"limiter": RateLimiter(4), "max_uses": 2}, ValueError, "more than max_uses=2"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        ReplayBuffer(**{"capacity": 10, "observation_space": POINT, "action_space": CHOICE} | options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: b.sample(0), ValueError, "batch_size"),
        (lambda b: b.sample(2, n_step=0), ValueError, "n_step"),
        (lambda b: b.sample(2, gamma=1.5), ValueError, "gamma"),
        (lambda b: b.sample(2, sample_range=(0, 2)), TypeError, "sample_range must be a slice"),
        (lambda b: b.sample(2, sample_range=slice(9, None)), NotEnoughData, "sample_range"),
        (lambda b: b.sample_sequences(2, 3, burn_in=-1), ValueError, "burn_in"),
        (lambda b: b.sample_episodes(1), NotEnoughData, "0 whole episodes"),
        (lambda b: b.get([2]), IndexError, "id 2 was evicted; the buffer holds ids 3 to 7"),
        (lambda b: b.get([8]), IndexError, "never given"),
        (lambda b: b.get([3.0]), TypeError, "ids must be"),
        (lambda b: b.update_priorities([3], [1]), ValueError, "Prioritized"),
        (lambda b: b.add(*step(0), priority=1), ValueError, "Prioritized"),
        (lambda b: b.extend(b.get([3], n_step=2)), ValueError, "n-step"),
        (lambda b: b.extend({"obs": 1}), TypeError, "vecenv.Batch"),
        (lambda b: (b.clear(), b.sample(1)), NotEnoughData, "empty"),
        (lambda b: (b.close(), b.add(*step(0))), RuntimeError, "closed"),
        (lambda b: (b.close(), b.sample(1)), RuntimeError, "closed"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(filled(8, capacity=5))


def test_a_failing_on_evict_loses_no_step():
    buffer = filled(2, on_evict=lambda batch: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        buffer.add(*step(2))
    assert buffer.get([1], n_step=2).next_obs.tolist() == [[0, 3]]


def test_info_columns_widen_and_lose_nothing():
    values = [np.array([1]), np.array([0.5]), np.array([2**60 + 1]), np.ones((1, 2)), ["a"], [None], {"in": [7]}]
    buffer = ReplayBuffer(9, POINT, CHOICE, info_keys=["x"])
    for t, value in enumerate(values):
        buffer.add(*step(t), info={"x": value, "dropped": [1]})
        if t == 1:
            assert_same(buffer.get([0, 1]).info, {"x": np.array([1, 0.5]), "_x": np.ones(2, bool)})
    info = buffer.get(buffer.ids()).info
    assert_same(list(info["x"]), [1.0, 0.5, 2**60 + 1, np.ones(2), "a", None, {"in": np.int_(7)}])
    assert info["_x"].all()


def test_torch_in_and_out():
    torch = pytest.importorskip("torch")
    space = spaces.Dict(image=spaces.Box(0, 255, (2, 2), np.uint8), words=spaces.Text(5))
    buffer = ReplayBuffer(4, space, POINT, sampler=Prioritized(alpha=1, beta=1, eps=0))
    obs, learned = {"image": np.full((2, 2, 2), 9), "words": ("a", "b")}, torch.tensor([1.0, 4], requires_grad=True)
    extras = {"rnn": {"h": learned.bfloat16()}}
    buffer.add(obs, torch.ones(2, 2), torch.zeros(2), obs, torch.zeros(2).bool(), [0, 0], extras=extras)
    buffer.update_priorities(torch.tensor([0, 1]), learned[:, None])
    batch = buffer.sample(5).to_torch("cpu")
    assert batch.id.tolist() == [0, 1, 1, 1, 1] and batch.weight.tolist() == [1, 0.25, 0.25, 0.25, 0.25]
    assert batch.obs["image"].dtype == torch.uint8 and batch.obs["words"] == tuple("abbbb")
    assert batch.extras["rnn"]["h"].tolist() == [1, 4, 4, 4, 4]
    assert batch.to_torch("meta").reward.device.type == "meta"


def test_concatenate_is_get_of_all():
    VARIABLE.seed(1)
    stack, buffer = vecenv.data.layout.Layout(VARIABLE).stack, ReplayBuffer(9, VARIABLE, CHOICE)
    parts = []
    for extras in (None, {"a": {"b": [1, 2]}}, {"a": {"b": [0.5, 1]}, "c": ["x", "y"]}):
        obs = stack([VARIABLE.sample(), VARIABLE.sample()])
        parts.append(buffer.get(buffer.add(obs, [0, 1], [0, 1], obs, [0, 0], [0, 0], extras=extras)))
    assert_same(Batch.concatenate(parts), buffer.get(buffer.ids()))


def test_concatenate_of_batches_built_by_hand():
    one = Batch((np.zeros((2, 3)), ("a", "b")), [0, 1], [0.0, 1.0], (np.zeros((2, 3)), ("c", "d")), [0, 0], [0, 1])
    both = Batch.concatenate([one, one])
    assert (both.obs[0].shape, both.obs[1], both.weight, len(both)) == ((4, 3), tuple("abab"), None, 4)
    with pytest.raises(ValueError, match="one or more"):
        Batch.concatenate([])
    with pytest.raises(ValueError, match="obs"):
        Batch.concatenate([steps(2), Batch({"a": np.zeros(2)}, *[np.zeros(2)] * 5)])


@pytest.mark.slow
@pytest.mark.parametrize(("use_writer", "extras"), [(False, {"t": [4, 4]}), (True, {"t": [4, 4]}), (True, None)])
def test_an_interrupt_at_any_line_leaves_only_true_rows(use_writer, extras):
    """Real KeyboardInterrupts, raised by a trace function before each line in turn."""

    def work(buffer, writer):
        if use_writer:
            writer.append(*step(4, (0, 1))[1:], extras=extras)
        else:
            buffer.add(*step(4, (0, 1)), extras=extras, priority=2)
        buffer.update_priorities(buffer.sample(2, n_step=2).id, [3, 4])

    def trace(frame, event, argument):
        nonlocal countdown
        if "vecenv/buffers" not in frame.f_code.co_filename:
            return None
        countdown -= event == "line"
        if countdown == 0:
            raise KeyboardInterrupt
        return trace

    for line in range(1, 10_000):
        buffer = ReplayBuffer(3 if extras else 4, POINT, CHOICE, sampler=Prioritized(), max_uses=9, seed=0)
        writer, countdown, tracer = buffer.writer(), line, sys.gettrace()
        writer.start(points(0, (0, 1)))
        for t in range(4):
            writer.append(*step(t, (0, 1))[1:]) if use_writer else buffer.add(*step(t, (0, 1)))
        try:
            sys.settrace(trace)
            work(buffer, writer)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        buffer.add(*step(5, (0, 1)))
        buffer.load_state_dict(buffer.state_dict()) if line % 2 else None
        assert buffer.stats().eligible == len(buffer) == buffer.capacity
        for batch in (buffer.get(buffer.ids(), n_step=3), buffer.sample(4, n_step=3)):
            assert_same(batch.obs, np.float32([batch.env_id, batch.action]).T.copy())
            assert_same(batch.next_obs, np.float32([batch.env_id, batch.action + batch.steps]).T.copy())
    assert line > 100


def test_a_plain_buffer_loads_no_optional_library():
    script = (
        "import sys, vecenv; from tests.buffers.support import filled; filled(5).sample(2, n_step=2);"
        "print(*{'torch', 'numba', 'h5py', 'lz4', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
