"""Infos: Gymnasium's vector form, and how they travel from the envs to it."""

from vecenv.infos.vector import from_rows, merge, row, split, take
from vecenv.infos.wire import pack, reporters

__all__ = ["from_rows", "merge", "pack", "reporters", "row", "split", "take"]
