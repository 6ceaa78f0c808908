"""Other libraries' tensors as NumPy arrays, without importing those libraries."""

from __future__ import annotations

from typing import Any

import numpy as np


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach") and hasattr(value, "cpu")


def to_numpy(value: Any) -> Any:
    """A torch tensor as an array, wherever it lives and whether or not it has a gradient; anything else as it is."""
    if type(value) is np.ndarray or not is_tensor(value):
        return value
    tensor = value.detach().cpu()
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
