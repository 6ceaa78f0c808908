"""The switch under which `scripts/test` takes the paths of macOS and ARM."""

import os
import sys

import pytest

from tests.envs import Counter
from vecenv import system


def offered(env):
    fd = system.anonymous_file()
    try:
        os.close(system.open_shared(system.share_file(fd)))
    except OSError:
        return "memfd" in os.readlink(f"/proc/self/fd/{fd}"), system.allowed_cores(), system.ORDERED_STORES
    return "files can be shared"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has anything to switch off")
def test_the_switch_reaches_workers(build, monkeypatch):
    monkeypatch.setenv("_VECENV_PORTABLE", "1")
    assert build("subproc", [Counter], context=None).call("run", offered) == ((False, [], False),)
