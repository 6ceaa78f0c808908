import multiprocessing.forkserver

import psutil
import pytest

from tests.systems import WINDOWS


@pytest.fixture(scope="module", autouse=True)
def _own_fork_server():
    """The hosts' server has their libraries loaded, which the other tests' workers must not inherit."""
    if WINDOWS:
        yield
        return
    server = multiprocessing.forkserver._forkserver
    modules = server._preload_modules

    def stop():
        if server._forkserver_pid:
            psutil.Process(server._forkserver_pid).kill()  # or `_stop` waits for all that it ever started
        server._stop()

    stop()
    yield
    stop()
    server.set_forkserver_preload(modules)
