"""The one interface to the operating system. No other module makes a call that differs between systems."""

import sys

from vecenv.system import activity, clock, features, forks, quotas

if sys.platform == "win32":
    from vecenv.system.windows import files, guard, offers, processes, waiting

    can_clone = bool  # which says False
else:
    from vecenv.system.posix import clones, files, guard, offers, processes, waiting

    can_clone, make_clones, order_clones = clones.can_clone, clones.make_clones, clones.order_clones

any_computing = activity.any_computing
count_sleeps = activity.count_sleeps
holds_lock_or_timer = activity.holds_lock_or_timer
own_files = activity.own_files
work_of = activity.work_of
Countdown = clock.Countdown
FORKS_SAFELY = features.LINUX
LONGEST_LOCK_WAIT = features.LONGEST_LOCK_WAIT
ORDERED_STORES = features.ORDERED_STORES
TIMER_TICK = features.TIMER_TICK
at_fork = forks.at_fork
close_on_fork = forks.close_on_fork
core_quotas = quotas.core_quotas
memory_quotas = quotas.memory_quotas
process_memory = quotas.process_memory

anonymous_file = files.anonymous_file
copy_access = files.copy_access
extend_file = files.extend_file
grow_pages = files.grow_pages
map_shared = files.map_shared
open_to_read = files.open_to_read
populate = files.populate
private_pages = files.private_pages
read_at = files.read_at
replace_file = files.replace_file
reserve = files.reserve
write_at = files.write_at
Guard = guard.Guard
Offer = offers.Offer
open_offer = offers.open_offer
ask_for_stack = processes.ask_for_stack
asked_stack = processes.asked_stack
become_worker = processes.become_worker
describe_exit = processes.describe_exit
drop_sentinels = processes.drop_sentinels
inheritable = processes.inheritable
interrupt = processes.interrupt
launch = processes.launch
leave_parent = processes.leave_parent
Poller = waiting.Poller
allowed_cores = waiting.allowed_cores
core_finder = waiting.core_finder
move_to_core = waiting.move_to_core
on_core = waiting.on_core
socket_pair = waiting.socket_pair
wait_for_socket = waiting.wait_for_socket
yield_core = waiting.yield_core
