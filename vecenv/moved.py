"""Release 0.1's names for modules that lie elsewhere. Its pickles name them, and its programs may import them."""

from __future__ import annotations

import sys
import types

from vecenv import errors
from vecenv.buffers import stats as replay_stats
from vecenv.collection import collector, policies, stats
from vecenv.runner import backends
from vecenv.runner.stepper import EpisodeOver


def register() -> None:
    lifecycle = types.ModuleType("vecenv.lifecycle")
    vars(lifecycle).update(_EpisodeOver=EpisodeOver)
    moved = {"backends": backends, "collector": collector, "policies": policies, "tally": stats, "lifecycle": lifecycle}
    for name, module in moved.items():
        sys.modules[f"vecenv.{name}"] = module
        setattr(sys.modules["vecenv"], name, module)
    sys.modules.update({"vecenv.integrations.ray_fleet": errors, "vecenv.integrations.ray_stats": replay_stats})
