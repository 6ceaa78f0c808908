"""What a worker takes from its parent, as it was when the runner was made. A replacement gets the same."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import NamedTuple


def import_path() -> list[str]:
    """`sys.path`, for any working directory. An entry that is no path is an import hook's, and must stay as it is."""
    entries = [entry or os.curdir for entry in sys.path if isinstance(entry, str)]
    return [os.path.abspath(entry) if os.path.exists(_first_part(entry)) else entry for entry in entries]


def _first_part(path: str) -> str:
    """The rest may lie inside a zip file."""
    return os.path.normpath(path).partition(os.sep)[0] or os.sep


class Origin(NamedTuple):
    folder: str | None  # None where it has been deleted
    environment: dict[str, str]
    path: list[str]
    argv: list[str]

    @classmethod
    def here(cls) -> Origin:
        folder = None
        with contextlib.suppress(FileNotFoundError):
            folder = os.getcwd()
        return cls(folder, dict(os.environ), import_path(), list(sys.argv))

    def for_worker(self, variables: dict[str, str]) -> Origin:
        folder = self.folder if self.folder and os.path.isdir(self.folder) else None
        return self._replace(folder=folder, environment=self.environment | variables)

    def adopt(self) -> None:
        """In a `multiprocessing` child, which starts with the parent's present state, or with its server's."""
        if self.folder:
            os.chdir(self.folder)
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment)
        sys.path[:] = self.path
