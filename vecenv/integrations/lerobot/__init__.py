"""LeRobot's dataset format, version 3, both ways. It is read and written with pyarrow and PyAV, not with `lerobot`."""

from vecenv.arguments import require

require("pyarrow", "lerobot", "LeRobot's format")
require("av", "lerobot", "LeRobot's format")

from vecenv.integrations.lerobot.reading import from_dataset  # noqa: E402
from vecenv.integrations.lerobot.writing import to_dataset  # noqa: E402

__all__ = ["from_dataset", "to_dataset"]
