import multiprocessing.forkserver

import pytest


@pytest.fixture(scope="module", autouse=True)
def _own_fork_server():
    """The hosts' server has their libraries loaded, which other tests of context="forkserver" must not inherit."""
    multiprocessing.forkserver._forkserver._stop()
    yield
    multiprocessing.forkserver._forkserver._stop()
    multiprocessing.set_forkserver_preload(["__main__"])
