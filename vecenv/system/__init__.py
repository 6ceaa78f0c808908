"""The one interface to the operating system. No other module makes a call that differs between systems."""

import sys

from vecenv.system.clock import Countdown
from vecenv.system.features import LONGEST_LOCK_WAIT, ORDERED_STORES, TIMER_TICK
from vecenv.system.quotas import core_quotas, memory_quotas, process_memory

if sys.platform == "win32":
    from vecenv.system.windows.files import (
        anonymous_file,
        copy_access,
        extend_file,
        grow_pages,
        map_shared,
        open_shared,
        open_to_read,
        private_pages,
        read_at,
        replace_file,
        reserve,
        share_file,
        write_at,
    )
    from vecenv.system.windows.guard import Guard
    from vecenv.system.windows.processes import (
        ask_for_stack,
        asked_stack,
        at_fork,
        become_worker,
        close_on_fork,
        describe_exit,
        drop_sentinels,
        inheritable,
        launch,
        leave_parent,
    )
    from vecenv.system.windows.waiting import (
        Poller,
        allowed_cores,
        any_computing,
        core_finder,
        move_to_core,
        on_core,
        socket_pair,
        wait_for_socket,
        yield_core,
    )
else:
    from vecenv.system.guard import Guard
    from vecenv.system.posix import (
        Poller,
        allowed_cores,
        anonymous_file,
        any_computing,
        at_fork,
        close_on_fork,
        copy_access,
        core_finder,
        extend_file,
        grow_pages,
        map_shared,
        move_to_core,
        on_core,
        open_shared,
        open_to_read,
        private_pages,
        read_at,
        replace_file,
        reserve,
        share_file,
        socket_pair,
        wait_for_socket,
        write_at,
        yield_core,
    )
    from vecenv.system.processes import (
        ask_for_stack,
        asked_stack,
        become_worker,
        describe_exit,
        drop_sentinels,
        inheritable,
        launch,
        leave_parent,
    )

__all__ = [
    "LONGEST_LOCK_WAIT",
    "ORDERED_STORES",
    "TIMER_TICK",
    "Countdown",
    "Guard",
    "Poller",
    "allowed_cores",
    "anonymous_file",
    "any_computing",
    "ask_for_stack",
    "asked_stack",
    "at_fork",
    "become_worker",
    "close_on_fork",
    "copy_access",
    "core_finder",
    "core_quotas",
    "describe_exit",
    "drop_sentinels",
    "extend_file",
    "grow_pages",
    "inheritable",
    "launch",
    "leave_parent",
    "map_shared",
    "memory_quotas",
    "move_to_core",
    "on_core",
    "open_shared",
    "open_to_read",
    "private_pages",
    "process_memory",
    "read_at",
    "replace_file",
    "reserve",
    "share_file",
    "socket_pair",
    "wait_for_socket",
    "write_at",
    "yield_core",
]
