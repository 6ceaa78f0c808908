import dataclasses
import time

import numpy as np
import pytest

import vecenv
from tests.collection.actors.support import fill, true_rows
from tests.collection.policies import weights_of


@pytest.mark.parametrize("backend", ["shmem", "subproc"])
@pytest.mark.slow
def test_rows_have_whole_weights_and_their_version(actors_of, backend):
    actors = actors_of(backend=backend)
    buffer = fill(actors, 1_000_000, max_staleness=2)
    actors.set_weights(weights_of(0, 100_000))
    with actors.running():
        for version in range(1, 30):
            buffer.version = version
            time.sleep(0.003)
            actors.set_weights(weights_of(version, 100_000))
            time.sleep(0.01)
    actors.collect(steps=4)
    seen = true_rows(buffer).extras["weights"]
    versions = buffer.core.store.rows.field["version"][: len(buffer)]
    assert (seen == versions[:, None]).all() and len(set(versions)) > 2 and (seen[-4:] == 29).all()
    assert buffer.stats().eligible == (versions >= 27).sum() and buffer.sample(999).extras["weights"].min() >= 27


def test_weights_set_after_a_load_have_the_loaded_version(actors_of):
    actors = actors_of(backend="dummy", num_workers=None)
    saved = fill(actors, max_staleness=2)
    saved.version = 500
    buffer = fill(actors, max_staleness=2)
    buffer.load_state_dict(saved.state_dict())
    actors.set_weights(weights_of(500))
    assert actors.collect(steps=8).steps == buffer.stats().eligible == 8


@pytest.mark.slow
def test_torch_weights(actors_of):
    import torch

    def make_policy(actor):
        net = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2)).to(torch.bfloat16).eval()

        def policy(obs):
            return net(torch.from_numpy(obs).bfloat16()).argmax(1)

        policy.load_state_dict, policy.net = net.load_state_dict, net
        return policy

    actors, net = actors_of(make_policy, "CartPole-v1", num_workers=1), make_policy(None).net
    buffer = fill(actors)
    with pytest.raises(RuntimeError, match=r"size mismatch for 1\.bias") as caught:
        actors.set_weights(net.state_dict() | {"1.bias": torch.zeros(3)})
    assert caught.value.phase == "policy"
    for action in (0, 1):
        net[1].bias.data[action], net[1].bias.data[1 - action] = 99, -99
        actors.set_weights(net.state_dict(keep_vars=True))
        net[1].bias.data[:] = 0
        actors.collect(steps=40)
    assert buffer.get(buffer.ids()).action.tolist() == [0] * 40 + [1] * 40


@pytest.mark.parametrize("away", ["none", "other", "same"])
def test_old_weights_stay_old_when_their_buffer_comes_back(actors_of, away):
    actors = actors_of(backend="dummy")
    buffer = fill(actors, max_staleness=2)
    actors.set_weights(weights_of(0))
    buffer.version = 10
    actors.buffer = fill(actors) if away == "other" else buffer if away == "same" else None
    actors.buffer = buffer
    actors.collect(steps=8)
    assert (len(buffer), buffer.stats().eligible) == (8, 0)
    actors.buffer = None
    actors.set_weights(weights_of(10))
    buffer.version = 12
    actors.buffer = buffer
    actors.collect(steps=8)
    assert buffer.stats().eligible == 8
    buffer.version = 13
    assert buffer.stats().eligible == 0


@pytest.mark.parametrize("detached", [False, True])
@pytest.mark.parametrize("first_set", [False, True])
def test_new_weights_raise_a_version_that_the_learner_has_left(actors_of, first_set, detached):
    actors = actors_of(backend="dummy")
    buffer = fill(actors, max_staleness=2)
    if first_set:
        actors.set_weights(weights_of(0))
    actors.collect(steps=8)
    actors.buffer = None if detached else buffer
    for number in range(1, 11):
        actors.set_weights(weights_of(number))
    assert buffer.version == (0 if detached else 10)
    actors.buffer = buffer
    actors.collect(steps=4)
    assert (buffer.version, buffer.stats().eligible) == (10, 4) and (buffer.sample(50).extras["weights"] == 10).all()


def test_a_version_is_raised_once_and_only_under_max_staleness(actors_of):
    first, second, free = (actors_of(backend="dummy") for _ in range(3))
    second.buffer = buffer = fill(first, max_staleness=2)
    fill(free)
    for number in range(6):
        if number > 3:
            buffer.version += 1
        for actors in (first, second, free):
            actors.set_weights(weights_of(number))
        assert (buffer.version, free.buffer.version) == (number, 0)


def test_weights_in_a_dataclass_keep_their_shapes(actors_of):
    def make_policy(actor):
        return type("Policy", (), {"__call__": lambda self, obs: obs, "load_state_dict": lambda self, weights: None})()

    actors, Params = actors_of(make_policy, backend="dummy"), dataclasses.make_dataclass("Params", ["kernel"])
    actors.set_weights(Params(np.ones(3)))
    with pytest.raises(ValueError, match=r"weights\['kernel'\] has shape \(4,\)"):
        actors.set_weights(Params(np.ones(4)))


@pytest.mark.slow
def test_weights_that_would_not_fit_are_refused(actors_of, monkeypatch):
    actors = actors_of()
    buffer = fill(actors, 100)
    monkeypatch.setenv("VECENV_AVAILABLE_MEMORY", "2e6")
    for weights in (weights_of(1, 100_000), {"a": np.broadcast_to(0.0, 10**13)}):
        with pytest.raises(MemoryError, match="weights of .* need .* 2.00 MB.*VECENV_AVAILABLE_MEMORY"):
            actors.set_weights(weights)
    actors.set_weights(weights_of(2))
    actors.collect(steps=4)
    assert (true_rows(buffer).extras["weights"] == 2).all()


class Keeping:
    """Hands what it was given to `check`, in the actor."""

    def __init__(self, check):
        self.load_state_dict = check

    def __call__(self, obs):
        return np.zeros(len(obs), int)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_kind_of_tensor_arrives(actors_of):
    import torch

    def kinds():
        eye = torch.eye(4) * 3
        return {
            "coo": eye.to_sparse().requires_grad_() * 2,
            "csr": eye.to_sparse_csr(),
            "bsr": eye.to_sparse_bsr(2),
            "quantized": torch.quantize_per_tensor(eye, 0.5, 1, torch.qint8),
            "channels": torch.quantize_per_channel(eye, torch.ones(4) / 2, torch.zeros(4).long(), 0, torch.quint8),
            "nested": torch.nested.nested_tensor([eye[0], eye[1, :2]]),
            "jagged": torch.nested.nested_tensor([eye[:1], eye[1:]], layout=torch.jagged),
            "conjugate": (eye * 1j).conj(),
            "float8": eye.to(torch.float8_e4m3fn),
            "transposed": torch.arange(6).view(2, 3).T,
            "empty": torch.zeros(0, 2),
            "masked": np.ma.masked_equal([1, 2], 2),
        } | ({"mkldnn": eye.to_mkldnn()} if torch.backends.mkldnn.is_available() else {})

    def described(value):
        if isinstance(value, np.ndarray):
            return value.tolist()
        if value.is_nested:
            return [part.tolist() for part in value.unbind()]
        dense = value.dequantize() if value.is_quantized else value.to_dense()
        return value.dtype, value.is_sparse, value.is_sparse_csr, dense.resolve_conj().tolist()

    def quantized(seed):
        torch.manual_seed(seed)
        layers = torch.nn.ModuleList([torch.nn.Linear(4, 4), torch.nn.LSTM(4, 2)])
        return torch.ao.quantization.quantize_dynamic(layers)

    def output(net):
        return net[1](net[0](torch.ones(1, 1, 4)))[0].tolist()

    with torch.random.fork_rng():
        net = quantized(1)
    expected = {name: described(value) for name, value in kinds().items()}, output(net)

    def check(weights):
        (own := quantized(2)).load_state_dict(weights["net"])
        assert ({name: described(value) for name, value in weights["kinds"].items()}, output(own)) == expected

    actors = actors_of(lambda actor: Keeping(check), "CartPole-v1", num_workers=1)
    for _ in range(2):
        actors.set_weights({"kinds": kinds(), "net": net.state_dict()})
        actors.collect(steps=4)


@pytest.mark.slow
def test_policies_run_without_gradients_and_the_caller_keeps_its_own(actors_of):
    import torch

    def make_policy(actor):
        cell, hidden = torch.nn.GRUCell(4, 3), [torch.zeros(len(actor.env_ids), 3)]

        def policy(obs):
            hidden[0] = cell(torch.from_numpy(obs), hidden[0])
            return vecenv.Decision(np.zeros(len(obs), int), {"graph": np.full(len(obs), hidden[0].requires_grad)})

        return policy

    actors = actors_of(make_policy, "CartPole-v1", backend="dummy")
    buffer = fill(actors)
    actors.collect(steps=8)
    assert not buffer.get(buffer.ids()).extras["graph"].any() and torch.is_grad_enabled()
