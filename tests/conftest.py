import contextlib
import os
import signal
import sys
import uuid

import psutil
import pytest
from hypothesis import HealthCheck, settings

from tests import extras
from tests.ray_cluster import running_cluster
from tests.support import ROOT, end_processes, slow
from tests.systems import WINDOWS
from vecenv.runner.backends import BACKENDS

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

# Seeded, so that a failure repeats. The deadline of each test is pytest-timeout's.
settings.register_profile(
    "vecenv", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("vecenv")

_FAILED = pytest.StashKey[bool]()


class _SharedRay(contextlib.ExitStack):
    """The cluster that one test on Ray hands to the next, since it takes ten seconds to start."""

    cluster = None

    def get(self):
        if self.cluster is None:
            self.cluster = self.enter_context(running_cluster())
            self.callback(setattr, self, "cluster", None)
        return self.cluster


_RAY = _SharedRay()


@pytest.fixture
def shared_cluster():
    return _RAY.get()


@pytest.fixture
def cluster(shared_cluster):
    """A module that needs other nodes overrides this with a `running_cluster` of its own."""
    return shared_cluster


@pytest.fixture(params=["dummy", slow("subproc"), "shmem"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def _no_ray_of_its_own(request, monkeypatch):
    """A runner that finds no cluster starts one, which would contact cloud metadata addresses."""
    if getattr(request.node, "callspec", None) and request.node.callspec.params.get("backend") == "ray":
        request.getfixturevalue("cluster")
    elif "cluster" not in request.fixturenames:
        monkeypatch.setitem(sys.modules, "vecenv.workers.ray.pool", None)


@pytest.fixture(params=[slow("subproc"), "shmem"])
def process_backend(request):
    return request.param


@pytest.fixture
def build():
    """`build(backend, factories, **options)` makes a runner, on two workers by default, that is closed afterwards."""
    runners = []

    def build(backend, factories, **options):
        runners.append(BACKENDS[backend](factories, **{"num_workers": 2} | options))
        return runners[-1]

    yield build
    for runner in runners:
        runner.close(terminate=True)


@pytest.fixture(scope="session", autouse=True)
def _however_started():
    """Undo what a background job, nohup or another working directory would hand down to the tests' processes."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in ("SIGHUP", "SIGQUIT", "SIGTERM"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda *_: None)  # still ignored here, but not after an exec
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        yield


@pytest.fixture(autouse=True)
def _no_process_outlives_a_failure(request):
    # Orphans are not our descendants, but they keep this variable.
    mark, before = f"TESTED_{uuid.uuid4().hex}", set(psutil.Process().children(recursive=True))
    os.environ[mark] = "1"
    yield
    del os.environ[mark]
    if request.node.stash.get(_FAILED, False):
        _RAY.close()  # the failure may have left it short of a node or of resources
        end_processes(set(psutil.Process().children(recursive=True)) - before, mark)


def pytest_addoption(parser):
    parser.addoption("--require-extras", action="store_true", help="fail, and not skip, where a package is missing")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return extras.judged((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.stash[_FAILED] = item.stash.get(_FAILED, False) or report.failed
    return extras.judged(report, item)


@pytest.hookimpl(tryfirst=True)  # before -m and xdist read the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if {"cluster", "shared_cluster"} & set(item.fixturenames) and not _on_ray(item):
            item.add_marker(pytest.mark.xdist_group("ray"))
        if _on_ray(item):
            item.add_marker(pytest.mark.slow)
        if getattr(item, "callspec", None) and item.callspec.params.get("context") in ("fork", "forkserver"):
            item.add_marker(pytest.mark.posix)
        if WINDOWS and item.get_closest_marker("posix"):
            item.add_marker(pytest.mark.skip(reason="needs POSIX"))
    # Those that share a cluster run in a row. Long ones come early, so that parallel workers end together.
    items.sort(key=lambda item: (not _on_shared_ray(item), not _on_ray(item), not item.get_closest_marker("slow")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    try:
        return (yield)
    finally:
        if nextitem is None or not _on_shared_ray(nextitem):
            _RAY.close()


def pytest_sessionfinish():
    _RAY.close()  # after Ctrl-C


def _on_ray(item):
    return any(mark.args == ("ray",) for mark in item.iter_markers("xdist_group"))


def _on_shared_ray(item):
    return _on_ray(item) and ("shared_cluster" in item.fixturenames or "cluster" not in item.fixturenames)
