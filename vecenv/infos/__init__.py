"""Infos: Gymnasium's vector form, and how they travel from the envs to it."""

from vecenv.infos.wire import as_pack, from_rows, merge, pack, row, split, take

__all__ = ["as_pack", "from_rows", "merge", "pack", "row", "split", "take"]
