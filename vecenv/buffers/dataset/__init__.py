"""Episodes on disk.

    writer -> Entries, with frames encoded -> recording -> part files and their index -> store -> the buffers' reading

An episode of T steps is T + 1 *entries*. Each has an observation and its info, and all but the first have the action,
reward and extras that led there. Its rows get their ids when it ends; until then it is known by a random *key*.
"""

from vecenv.buffers.dataset import intake  # noqa: F401  it registers the destination
from vecenv.buffers.dataset.dataset import Dataset
from vecenv.buffers.dataset.windows import Windows

__all__ = ["Dataset", "Windows"]
