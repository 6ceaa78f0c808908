"""Files and memory, which behave alike on every system."""

import os

import numpy as np
import psutil
import pytest

from tests.buffers.support import assert_same, filled
from vecenv import ReplayBuffer, system
from vecenv.buffers.checkpoint import containers
from vecenv.system.features import LINUX


@pytest.mark.parametrize("name", ["buffer.ckpt", "buffer.h5"])
def test_a_save_replaces_a_checkpoint_that_is_being_loaded(tmp_path, monkeypatch, name):
    old, opened = filled(2), containers.open_file
    old.save(path := tmp_path / name)
    with monkeypatch.context() as patch:
        patch.setattr(containers, "open_file", lambda file: filled(3).save(path) or opened(file))
        loaded = ReplayBuffer.load(path)
    assert_same(loaded.get(loaded.ids()), old.get(old.ids()))
    assert len(ReplayBuffer.load(path)) == 3 and os.listdir(tmp_path) == [name]


def test_a_file_grows_under_its_mappings():
    with open(system.anonymous_file(), "rb") as file:
        system.extend_file(fd := file.fileno(), 4096)
        small = system.map_shared(fd, 4096)
        small[7] = 1
        for size in (1 << 20, 8192):
            system.extend_file(fd, size)
        large = system.map_shared(fd, os.fstat(fd).st_size)
    large[9] = 2
    assert (len(large), large[7], small[9], large[-1]) == (1 << 20, 1, 2, 0)


def test_populating_maps_pages_and_changes_no_value():
    with open(system.anonymous_file(), "rb") as file:
        system.extend_file(file.fileno(), 1 << 24)
        array = np.frombuffer(system.map_shared(file.fileno(), 1 << 24), np.uint8)
    array[5000], before = 1, psutil.Process().memory_info().rss
    system.populate(array[4097:])
    assert psutil.Process().memory_info().rss - before > 1 << 23 or not LINUX
    assert array.nonzero()[0].tolist() == [5000]
