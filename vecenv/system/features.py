"""What the system and the processor offer beyond the portable minimum."""

import os
import platform
import sys
import threading

# For the tests, which make Linux on x86 go the ways of macOS and ARM. Workers inherit it. It is no option for users.
_PORTABLE = bool(os.environ.get("_VECENV_PORTABLE"))

LINUX = sys.platform == "linux" and not _PORTABLE
# Mailboxes need memory barriers, which Python lacks. x86 keeps stores in order, and there a lock is a full fence.
ORDERED_STORES = platform.machine() in ("x86_64", "AMD64") and not _PORTABLE

# Seconds. On Windows, Ctrl-C does not end a wait for a lock, and sleeps and `time.monotonic` go by ticks.
LONGEST_LOCK_WAIT, TIMER_TICK = (0.1, 0.016) if sys.platform == "win32" else (threading.TIMEOUT_MAX, 0.0)
