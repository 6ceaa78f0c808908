"""Buffers in other processes, such as a DataLoader's workers."""

import multiprocessing
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

from tests.buffers.support import CHOICE, POINT, filled, step, steps
from tests.datasets.support import demonstrations
from tests.envs import Counter
from tests.support import run_script
from vecenv import Actors, Prioritized, ReplayBuffer, RolloutBuffer
from vecenv.data.packing import pack_for_worker, receiving_as, unpack

pytestmark = [pytest.mark.posix, pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")]


def forked(function):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(function()))
    child.start()
    try:
        assert ours.poll(20), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


def drawing(kind, seed):
    if kind == "rollout":
        buffer = RolloutBuffer(POINT, CHOICE, seed=seed)
        buffer.extend(steps(999))
        return lambda: tuple(next(buffer.minibatches(100)).id.tolist())
    buffer = filled(999, seed=seed, sampler=Prioritized() if kind == "prioritized" else None)
    if kind == "loaded":
        buffer.load_state_dict(buffer.state_dict())
    buffer.can_sample()  # so that no child has to load numba
    return lambda: tuple(buffer.sample(9).id.tolist())


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("kind", ["uniform", "prioritized", "loaded", "rollout"])
def test_each_copy_has_draws_of_its_own_which_a_seed_repeats(kind, seed):
    def run():
        draw = drawing(kind, seed)
        return [forked(draw), forked(draw), draw()]

    first = run()
    assert len(set(first)) == 3
    assert seed is None or (run() == first and drawing(kind, seed)() == first[-1])


def test_a_fork_waits_for_another_threads_add():
    entered, forking, other = threading.Event(), threading.Event(), filled(2)

    class Slow:
        def __deepcopy__(self, memo):
            if len(copies) == 1:  # the first copy is made before the lock is taken
                entered.set()
                forking.wait(20)
                threading.Event().wait(0.1)
                other.sample(1)  # this needs a lock that the fork takes too
            copies.append(1)
            return self

    copies, left = [], []
    buffer = ReplayBuffer(1, POINT, CHOICE, on_evict=left.append)
    buffer.add(*step(0), extras={"slow": [Slow()]})
    thread = threading.Thread(target=buffer.add, args=step(1))  # it copies the row that it evicts
    thread.start()
    assert entered.wait(20)
    forking.set()
    assert forked(lambda: buffer.get(buffer.ids()).action.tolist()) == [1]
    thread.join()


def test_a_copy_that_multiprocessing_sends_draws_its_own_and_a_plain_pickle_goes_on():
    def run():
        buffer = filled(999)
        copies = [pickle.loads(dumps(buffer)) for dumps in (ForkingPickler.dumps, ForkingPickler.dumps, pickle.dumps)]
        return [tuple(each.sample(9).id.tolist()) for each in (*copies, buffer)]

    first = run()
    assert len(set(first)) == 3 and first[2] == first[3] and run() == first


def test_a_copy_that_is_packed_for_workers_draws_by_its_receivers_name_and_a_users_pickle_goes_on():
    def draws(name, packed):
        with receiving_as(name):
            return tuple(unpack(packed).sample(9).id.tolist())

    buffer = filled(999)
    packed, pickled, original = pack_for_worker(buffer), pickle.dumps(buffer), tuple(buffer.sample(9).id.tolist())
    assert len({draws("env 0", packed), draws("env 1", packed), original}) == 3
    assert draws("env 0", packed) == draws("env 0", pack_for_worker(filled(999)))
    assert draws("env 0", pickled) == tuple(unpack(packed).sample(9).id.tolist()) == original


def test_the_copies_in_factories_draw_apart_and_alike_in_every_run(build):
    buffer = filled(999)

    def factory():
        env = Counter()
        env.drawn = tuple(buffer.sample(9).id.tolist())
        return env

    first, second = (build("shmem", [factory] * 2).get_attr("drawn") for _ in range(2))
    assert first == second and len({*first, factory().drawn}) == 3


def test_the_copies_in_make_policy_draw_apart_and_alike_on_every_backend(tmp_path):
    buffer = filled(999)

    def make_policy(actor):
        (tmp_path / str(actor.index)).write_text(str(buffer.sample(9).id))
        return lambda obs: np.zeros(len(actor.env_ids), np.int64)

    def run(backend):
        with Actors(Counter, 2, make_policy, None, backend=backend, num_workers=2, seed=0) as actors:
            actors.collect(steps=2)
        return [(tmp_path / name).read_text() for name in "01"]

    first = run("shmem")
    assert first == run("dummy") and len({*first, str(buffer.sample(9).id)}) == 3


def test_a_dataset_that_was_received_is_sent_on_with_draws_of_its_own(tmp_path):
    (tmp_path / "sent").write_bytes(pickle.dumps(demonstrations(tmp_path / "data", [30])))
    source = f"""
        import pathlib, pickle, vecenv
        from multiprocessing.reduction import ForkingPickler
        data = pickle.loads(pathlib.Path({str(tmp_path / "sent")!r}).read_bytes())
        print(len({{pickle.loads(ForkingPickler.dumps(data)).sample(20).id.tobytes() for _ in range(2)}}))
    """
    assert run_script(tmp_path, source) == "2\n"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_data_loaders_workers_draw_apart_in_every_epoch_and_leave_no_file(tmp_path, method):
    pytest.importorskip("torch")
    source = f"""
        import os, torch
        from tests.buffers.support import filled

        class Draws(torch.utils.data.IterableDataset):
            def __init__(self, buffer):
                self.buffer = buffer

            def __iter__(self):
                yield str(self.buffer.sample(9).id)

        if __name__ == "__main__":
            draws = Draws(filled(999, directory={str(tmp_path / "frames")!r}))
            loader = torch.utils.data.DataLoader(draws, None, num_workers=2, multiprocessing_context={method!r})
            print(len({{*loader, *loader}}), os.listdir({str(tmp_path / "frames")!r}))
    """
    assert run_script(tmp_path, source) == "4 []\n"


def test_fork_hooks_wait_for_the_first_buffer_and_no_import_is_hooked(tmp_path):
    source = """
        import os
        hooks = []
        os.register_at_fork = lambda **given: hooks.extend(given.values())
        from tests.buffers.support import filled
        ours = lambda: sum("vecenv.buffers" in str(getattr(hook, "__module__", "")) for hook in hooks)
        before, finders = ours(), list(sys.meta_path)
        filled(2).sample(1), filled(2)
        print(before, ours(), sys.meta_path == finders)
    """
    assert run_script(tmp_path, source) == "0 3 True\n"


@pytest.mark.slow
def test_copies_that_ray_sends_draw_their_own():
    ray = pytest.importorskip("ray")
    buffer = filled(50)
    sent = ray.cloudpickle.dumps(buffer)
    draws = [
        each.sample(32).id.tobytes() for each in (ray.cloudpickle.loads(sent), ray.cloudpickle.loads(sent), buffer)
    ]
    assert len(set(draws)) == 3 and not ray.is_initialized()
