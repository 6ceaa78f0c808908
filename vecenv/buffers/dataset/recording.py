"""One process's way into a dataset's folder. It writes only files of its own, so it needs no lock against others."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import secrets
import threading
import time
import weakref
from typing import Any

import numpy as np

from vecenv.buffers.columns.flat import Flat, describe
from vecenv.buffers.dataset import files
from vecenv.buffers.dataset.writer import DatasetWriter, Delivery, Ending, Entries
from vecenv.buffers.store.provenance import Seeds
from vecenv.data.layout import object_array
from vecenv.system.interrupts import deferred, new_lock

_PART_BYTES = 8 << 20
_PAUSE = 0.25  # seconds between two looks for episodes that have ended
_SHELF = 500  # parts in one folder


class Recording:
    """Deliveries wait in memory until their episode ends or they fill a part. A write that fails loses none."""

    def __init__(self, folder: str, header: files.Header, parts: list[files.Part]) -> None:
        self._folder, self.header, self._pid = folder, header, os.getpid()
        self._time = max((part.contents["time"] for part in parts), default=0)  # new ones come after, on any clock
        self._noted = {(start, stop) for part in parts for start, stop in part.contents.get("seeds", ())}
        self.seeds = Seeds(self._noted)
        self._name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(6)}"
        self.written = 0  # parts. Nothing is kept of them, so that memory does not grow
        self.last_added: dict[int, int] = {}  # env id -> the key of its last whole episode from `add_episode`
        self._writers: weakref.WeakSet[DatasetWriter] = weakref.WeakSet()
        self._lock, self._writing = new_lock(), new_lock()  # the first guards the next two; the second all below
        self._arrived: list[Delivery] = []
        self._nbytes = 0
        self._held: list[Entries] = []
        self._open: dict[int, list[int]] = {}  # by key: env id, the episode before, and the steps that are on disk
        self._ended: dict[int, Ending] = {}
        self._forgotten: set[int] = set()
        self._failed = self._abandoned = self.closed = False
        # At exit, it closes after backgrounds have stopped.
        self._at_exit = multiprocessing.util.Finalize(None, self.close, exitpriority=5)
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="vecenv-dataset", daemon=True)
        self._thread.start()

    def writer(self, previous: dict[int, int] | None = None) -> DatasetWriter:
        self.admit()
        self._writers.add(writer := DatasetWriter(self.header, self, previous))
        return writer

    def path_of(self, part: int) -> str:
        return os.path.join(self._folder, files.PARTS, f"{self._name}-{part // _SHELF}", f"{part:08}.zip")

    def admit(self) -> None:
        if self.closed or os.getpid() != self._pid:
            state = "closed" if self.closed else "recording in the process that opened it"
            raise RuntimeError(f"the dataset is {state}. To add to it, open it here with Dataset(path, append=True)")
        if self._failed or self._nbytes > 2 * _PART_BYTES:
            self._write()

    def put(self, delivery: Delivery) -> None:
        with self._lock:
            self._arrived.append(delivery)
            self._nbytes += delivery.nbytes
        if self._nbytes > _PART_BYTES:
            self._wake.set()

    def forget(self, key: int) -> None:
        """Have an episode under way never end, so that no reader sees it."""
        with self._writing:
            self._forgotten.add(key)

    def flush(self) -> None:
        """Write the episodes that have ended."""
        if os.getpid() == self._pid:
            for writer in list(self._writers):
                writer.drain()
            self._write()

    def close(self) -> None:
        """Cut the episodes under way, and write everything. If that fails, it can be tried again."""
        if os.getpid() == self._pid:
            self.closed = True
            self._wake.set()
            for writer in list(self._writers):
                writer.drain()
            self._write(cut=True)
            self._at_exit.cancel()
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def abandon(self) -> None:
        """Have the thread close it. The garbage collector calls this, perhaps in a thread that `close` waits for."""
        self._abandoned = True

    def _run(self) -> None:
        while not self.closed:
            self._wake.wait(_PAUSE)
            self._wake.clear()
            with contextlib.suppress(Exception):  # the next caller tries again, and so gets the error
                if self._abandoned:
                    self.close()
                elif not self.closed:
                    self._write()

    def _write(self, cut: bool = False) -> None:
        with self._writing, deferred():
            with self._lock:
                arrived, self._arrived, nbytes = self._arrived, [], self._nbytes
            for delivery in arrived:
                self._held += [] if delivery.entries is None else [delivery.entries]
                self._open.update((key, [*start, 0]) for key, start in delivery.begun.items())
                self._ended.update((key, ending) for key, ending in delivery.ended.items() if key in self._open)
            if cut:
                for key in sorted(self._open.keys() - self._forgotten - self._ended.keys()):
                    self._ended[key] = False, False, b""
            if not self._ended and nbytes <= _PART_BYTES:
                return
            self._failed = True
            entries = Entries.join(self._held) if self._held else None
            rest = None
            if entries is not None and nbytes <= _PART_BYTES:
                due = np.isin(entries.keys, list(self._ended))
                entries, rest = entries[due], entries[~due]
            try:
                self._write_part(entries)
            except OSError as error:
                raise OSError(error.errno, f"cannot write to the dataset: {error.strerror}", self._folder) from error
            self._held, self._failed = [rest] if rest is not None and len(rest.keys) else [], False
            with self._lock:
                self._nbytes += sum(each.nbytes for each in self._held) - nbytes

    def _write_part(self, entries: Entries | None) -> None:
        part, reached = files.PartWriter(), {}
        contents: dict[str, Any] = {"dataset": self.header.checksum, "time": max(time.time_ns(), self._time + 1)}
        pieces = np.empty((0, len(files.PIECE)), np.int64)
        if entries is not None and len(entries.keys):
            entries = entries[entries.keys.argsort(kind="stable")]
            keys, times = entries.keys, entries.times
            starts = np.append(True, (keys[1:] != keys[:-1]) | (times[1:] != times[:-1] + 1)).nonzero()[0]
            pieces = np.column_stack([keys[starts], times[starts], np.diff(starts, append=len(keys))])
            reached = {key: first + count - 1 for key, first, count in pieces.tolist()}
            part.add("entries", self.header.row, entries.columns)
            for name, flat in (("info", entries.info), ("extras", entries.extras)):
                if flat:
                    contents[name] = _add_sparse(part, name, flat)
        episodes, records = [], []
        for key, (terminated, truncated, record) in self._ended.items():
            env_id, previous, length = self._open[key]
            if length := reached.get(key, length):
                episodes.append([key, length, env_id, int(terminated), int(truncated), previous])
                records.append((record, 0))
        if episodes:
            part.add("records", files.RECORD, [object_array(records)])
        if episodes or reached.keys() - self._ended.keys():
            seeds = set(map(tuple, self.seeds.state()["seed_ranges"])) - self._noted
            contents |= {"pieces": pieces.tolist(), "episodes": episodes, "seeds": sorted(seeds)}
            part.write(self.path_of(self.written), contents)
            self.written, self._time, self._noted = self.written + 1, contents["time"], self._noted | seeds
        for key in reached.keys() & self._open.keys():
            self._open[key][2] = reached[key]
        while self._ended:
            del self._open[self._ended.popitem()[0]]


def _add_sparse(part: files.PartWriter, name: str, flat: Flat) -> list[Any]:
    columns = []
    for values, mask in flat.values():
        if values.dtype.hasobject:
            blobs = [files.json_blob(item) if has else (b"", 0) for item, has in zip(values, mask, strict=True)]
            values = object_array(blobs)
        columns += [mask, values]
    described = describe(flat)
    part.add(name, files.sparse_dtype(described), columns)
    return described
