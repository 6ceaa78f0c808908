import os

import pytest
from hypothesis import HealthCheck, settings

from vecenv.backends import BACKENDS

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

# Seeded, so that a failure repeats. The deadline of each test is pytest-timeout's.
settings.register_profile(
    "vecenv", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("vecenv")


@pytest.fixture(params=["dummy", "subproc", "shmem"])
def backend(request):
    return request.param


@pytest.fixture(params=["subproc", "shmem"])
def process_backend(request):
    return request.param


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
