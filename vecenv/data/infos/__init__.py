"""Infos: Gymnasium's vector form, and how they travel from the envs to it."""

from vecenv.data.infos.vector import columns, from_rows, joined, mask_name, merge, only, row, split, take, with_rows
from vecenv.data.infos.wire import Columns, pack

__all__ = [
    "Columns",
    "columns",
    "from_rows",
    "joined",
    "mask_name",
    "merge",
    "only",
    "pack",
    "row",
    "split",
    "take",
    "with_rows",
]
