"""A pool hosts any object, and knows nothing of envs."""

import os
import time
from concurrent.futures import Future

import numpy as np
import pytest

from tests.support import every_backend
from tests.systems import KILL
from vecenv import WorkerDied
from vecenv.data.packing import Bulk
from vecenv.failures import Failure
from vecenv.runner.backends import pool_of
from vecenv.workers.messages import Request


class Clerk:
    def __init__(self, status, remote):
        self.promised = {}

    def add(self, a, b):
        return a + b

    def promise(self, name):
        return self.promised.setdefault(name, Future())

    def keep(self, name):
        self.promised[name].set_result(f"kept {name}")

    def bulk(self, size):
        return Bulk("head", [np.full(size, 1, np.uint8), np.full(2, 7, np.uint8)])

    def die(self):
        os.kill(os.getpid(), KILL)

    def close(self):
        return []


@pytest.fixture
def start():
    pools = []

    def start(backend):
        pools.append(pool := pool_of(backend, {"num_workers": 1})[0])
        pool.start(1, lambda ids: Clerk)
        return pool

    yield start
    for pool in pools:
        pool.stop(0)


def exchange(pool, count, **requests):
    """Submit these, each tagged with its name, and return the next `count` replies or losses."""
    for tag, (method, *args) in requests.items():
        pool.submit(pool.workers[0], Request(method, tuple(args)), tag)
    news, deadline = {}, time.monotonic() + 60
    while len(news) < count and time.monotonic() < deadline:
        pool.wait(0.05, lambda _, tag, __, value: news.update({tag: value}), lambda _, error: news.update(lost=error))
    return news


@every_backend
def test_replies_find_their_requests_in_any_order(start, backend):
    pool = start(backend)
    assert exchange(pool, 1, a=("promise", "a"), b=("promise", "b"), sum=("add", 1, 2)) == {"sum": 3}
    assert exchange(pool, 2, keep=("keep", "b")) == {"keep": None, "b": "kept b"}
    assert exchange(pool, 3, keep=("keep", "a"), sum=("add", 3, 4)) == {"keep": None, "a": "kept a", "sum": 7}
    assert pool.idle()


@pytest.mark.parametrize("backend", ["dummy", "shmem"])
def test_an_exception_is_a_reply_and_a_resync_drops_the_rest(start, backend):
    pool = start(backend)
    failure = exchange(pool, 1, late=("promise", "a"), wrong=("add", 1, "2"))["wrong"]
    assert isinstance(failure, Failure) and isinstance(failure.exception(), TypeError)
    assert pool.resync() == [] and pool.idle()
    assert exchange(pool, 2, keep=("keep", "a"), sum=("add", 1, 2)) == {"keep": None, "sum": 3}


@pytest.mark.slow
def test_bulk_arrives_whole_and_a_dead_worker_is_replaced(start):
    pool = start("subproc")
    for size in (3, 3_000_000):
        value, data = exchange(pool, 1, bulk=("bulk", size))["bulk"]
        assert value == "head" and bytes(data) == b"\1" * size + b"\7\7"
    assert isinstance(exchange(pool, 1, die=("die",))["lost"], WorkerDied)
    pool.replace(pool.workers[0])
    assert exchange(pool, 1, sum=("add", 1, 2)) == {"sum": 3}
