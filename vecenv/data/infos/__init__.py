"""Infos: Gymnasium's vector form, and how they travel from the envs to it."""

from vecenv.data.infos.vector import columns, from_rows, mask_name, merge, row, split, take
from vecenv.data.infos.wire import pack, reporters

__all__ = ["columns", "from_rows", "mask_name", "merge", "pack", "reporters", "row", "split", "take"]
