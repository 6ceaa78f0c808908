"""Release 0.1's names for modules that now lie elsewhere. Its pickles, and programs that import them, still work."""

from __future__ import annotations

import sys
import types

from vecenv.collection import collector, policies, stats
from vecenv.runner import backends, lifecycle

_MOVED = {"backends": backends, "collector": collector, "policies": policies, "tally": stats, "lifecycle": lifecycle}


def register() -> None:
    package = sys.modules["vecenv"]
    module: types.ModuleType
    for name, module in _MOVED.items():
        sys.modules[f"vecenv.{name}"] = module
        setattr(package, name, module)
