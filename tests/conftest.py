import os

import pytest
from hypothesis import HealthCheck, settings

from tests.ray_cluster import running_cluster
from vecenv.runner.backends import BACKENDS

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

# Seeded, so that a failure repeats. The deadline of each test is pytest-timeout's.
settings.register_profile(
    "vecenv", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("vecenv")


ON_RAY = pytest.param("ray", marks=pytest.mark.xdist_group("ray"))


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        yield cluster


def _prepared(request):
    if request.param == "ray":
        request.getfixturevalue("cluster")
    return request.param


@pytest.fixture(params=["dummy", "subproc", "shmem"])
def local_backend(request):
    return request.param


@pytest.fixture(params=["dummy", "subproc", "shmem", ON_RAY])
def backend(request):
    return _prepared(request)


@pytest.fixture(params=["subproc", "shmem", ON_RAY])
def process_backend(request):
    return _prepared(request)


@pytest.fixture
def build():
    """`build(backend, factories, **options)` makes a runner, on two workers by default, that is closed afterwards."""
    runners = []

    def build(backend, factories, **options):
        runners.append(BACKENDS[backend](factories, **{"num_workers": 2, **options}))
        return runners[-1]

    yield build
    for runner in runners:
        runner.close(terminate=True)


def pytest_collection_modifyitems(config, items):
    """Actors take seconds to start, so a test that the backends share runs on Ray with its last parameters only."""
    on_ray = [item for item in items if "ray" in map(_parameters(item).get, ("backend", "process_backend"))]
    kept = {(item.path, item.originalname): item for item in on_ray}.values()
    dropped = set(on_ray) - set(kept)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}
