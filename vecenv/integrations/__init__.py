"""Adapters to other libraries. Import the one you need: each loads its library."""

import sys

from vecenv import errors
from vecenv.buffers import stats

# Release 0.1's pickles name these modules.
sys.modules.update({"vecenv.integrations.ray_fleet": errors, "vecenv.integrations.ray_stats": stats})
