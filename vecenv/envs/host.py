"""A group as a pool hosts it. Beside its results, the replies carry what the parent could not otherwise see."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vecenv.data.packing import Bulk
from vecenv.envs.adaptive import AdaptiveGroup
from vecenv.envs.arguments import Ids, RebuildSpec, Result, Rules
from vecenv.envs.batch import BatchGroup, are_batched
from vecenv.envs.factories import Factories, Slice
from vecenv.envs.results import SPARE, BlockPlan, ResultBlock
from vecenv.failures import Failure
from vecenv.system.shared_array import SharedArray


def hosts_of(factories: Sequence[Any], rules: Rules, host: Callable[..., Any]) -> Callable[[range], Any]:
    """For `Pool.start`: each worker's object is `host(make_group, status, remote)`."""
    every = Factories(factories)
    if are_batched(factories, rules):
        return lambda ids: functools.partial(host, functools.partial(BatchGroup, ids, Slice(every, ids[:1]), rules))
    return lambda ids: functools.partial(host, functools.partial(AdaptiveGroup, ids, Slice(every, ids), rules))


class GroupHost:
    def __init__(self, make_group: Callable[[Any, bool], Any], status: Any, remote: bool) -> None:
        self.group = make_group(status, remote)
        self._copies_journal = self.group.copies_journal
        self._private: ResultBlock | None = None  # where results go when no memory is shared

    @property
    def background(self) -> Any:
        return self.group if self.group.concurrent else None

    def build(self) -> Any:
        return self.ask("build")

    def attach(self, plan: BlockPlan, memory: Any) -> None:
        """`memory` is the parent's block. With None, the rows go home with each reply."""
        ids = self.group.ids
        if memory is None:
            self._private = ResultBlock(plan.for_own_rows(len(ids)))
            self.group.attach(self._private, slice(None))
        else:
            # Views of its own even in the parent's process, so that its columns of objects are not those handed out.
            block = ResultBlock(plan, memory.memory if isinstance(memory, SharedArray) else memory)
            self.group.attach(block, slice(ids.start, ids.stop))

    def move(self, method: str, ids: Ids, slot: int, *args: Any) -> Any:
        """The group's `reset` or `step`, for a parent that has no block in common with it."""
        rows = None if ids is None else [i - self.group.ids.start for i in ids]
        export = self._private.export  # type: ignore[union-attr]
        if self.group.concurrent:
            return self.group.start(method, ids, SPARE, *args, then=lambda one: Bulk(self.reported(one), export(rows)))
        return Bulk(self.ask(method, ids, SPARE, *args), export(rows))

    def ask(self, method: str, *args: Any) -> Any:
        """Any method of the group. Where its envs run side by side, the value is a future."""
        group = self.group
        if group.concurrent:
            return group.start(method, *args, then=self.reported)
        try:
            result = getattr(group, method)(*args)
        except BaseException:
            group.interrupted()
            raise
        return self.reported(result) if self._copies_journal or group.advice else result

    def rebuild(self, specs: Mapping[int, RebuildSpec]) -> Any:
        return self.ask("rebuild", specs)

    def reported(self, result: Result | None) -> Result | None:
        """With the journal's new entries, so that the parent's copy of it outlives this worker."""
        if advice := self.group.advice:
            result = (result or Result())._replace(advice=advice.copy())
            advice.clear()
        entries = self.group.new_journal_entries()
        return (result or Result())._replace(journal=entries) if entries else result

    def close(self) -> list[Failure]:
        return self.group.close()  # type: ignore[no-any-return]
