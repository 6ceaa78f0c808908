"""The one interface to the operating system. No other module makes a call that differs between systems."""

from vecenv.system.posix import grow_pages, private_pages, read_at, write_at

__all__ = ["grow_pages", "private_pages", "read_at", "write_at"]
