"""The switch under which `scripts/test` takes the paths of macOS and ARM."""

import sys

import pytest

from tests.envs import Counter
from vecenv import system
from vecenv.system.shared_array import SharedArray


def offered(env):
    return SharedArray(1).handle.path.startswith("/proc"), system.allowed_cores(), system.ORDERED_STORES


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has anything to switch off")
@pytest.mark.slow
def test_the_switch_reaches_workers(build, monkeypatch):
    monkeypatch.setenv("_VECENV_PORTABLE", "1")
    assert build("subproc", [Counter], context=None).call("run", offered) == ((False, [], False),)
