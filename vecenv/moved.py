"""The names that stored pickles have for modules which now lie elsewhere."""

from __future__ import annotations

import sys
import types

from vecenv import errors
from vecenv.buffers import stats as replay_stats
from vecenv.buffers.sampling import hindsight, priorities, samplers
from vecenv.collection import collector, policies, stats
from vecenv.data import layout
from vecenv.runner import backends
from vecenv.runner.stepper import EpisodeOver


def register() -> None:
    lifecycle = types.ModuleType("vecenv.lifecycle")
    vars(lifecycle).update(_EpisodeOver=EpisodeOver)
    moved = {
        "backends": backends,
        "buffers.hindsight": hindsight,
        "buffers.priorities": priorities,
        "buffers.samplers": samplers,
        "collector": collector,
        "integrations.ray_fleet": errors,
        "integrations.ray_stats": replay_stats,
        "layout": layout,
        "lifecycle": lifecycle,
        "policies": policies,
        "tally": stats,
    }
    sys.modules.update({f"vecenv.{name}": module for name, module in moved.items()})
