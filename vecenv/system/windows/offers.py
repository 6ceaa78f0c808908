"""How another process comes by an anonymous file on Windows: by its name, which is random."""

from __future__ import annotations

from vecenv.system.windows.files import open_shared, share_file

open_offer = open_shared


class Offer:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    def handle(self) -> str:
        return share_file(self._fd)
