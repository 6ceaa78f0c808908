"""What has been decided for each env and is still to be played: a step in flight, or the rest of a chunk."""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv.collection.policies import Decision, take_rows
from vecenv.data.layout import Layout, object_array

Decided = tuple[np.ndarray | None, Decision]  # rows of a batch (None for all) that took a real step, and its decision


class Plans:
    """It holds copies, since the policy may reuse its arrays."""

    def __init__(self, actions: Layout, num_envs: int, size: int) -> None:
        self._layout, self._size = actions, size
        self.left = np.zeros(num_envs, np.intp)  # an env's actions are the last so many of its row
        self._actions = [column.reshape(num_envs, size, *column.shape[1:]) for column in actions.empty(num_envs * size)]
        # Extras and priorities may differ in form from one decision to the next, so they stay with theirs.
        self._notes = np.empty(num_envs, object)
        self._note_row, self._note_number = np.zeros((2, num_envs), np.intp)  # number 0 is for none
        self._count = 0

    def put(self, ids: np.ndarray, decision: Decision, steps: int | None) -> None:
        """Its actions have an axis of this many `steps`, or no such axis."""
        for index, part in enumerate(self._layout.flatten(decision.action)):
            table, part = self._actions[index], part if isinstance(part, np.ndarray) else object_array(part)
            if part.dtype != table.dtype:  # envs get the policy's dtype
                dtype = np.result_type(part, table) if self.left.any() else part.dtype
                table = self._actions[index] = table.astype(dtype)
            table[ids, slice(-steps, None) if steps else -1] = part
        self.left[ids], self._note_number[ids] = steps or 1, 0
        if decision.extras is not None or decision.priority is not None:
            rows, self._count = np.arange(len(ids)), self._count + 1
            self._notes[ids] = take_rows(Decision(None, decision.extras, None, decision.priority), self._layout, rows)
            self._note_row[ids], self._note_number[ids] = rows, self._count

    def next_actions(self, ids: np.ndarray) -> Any:
        places = -self.left[ids]
        return self._layout.batch([table[ids, places] for table in self._actions])

    def played(self, ids: np.ndarray) -> tuple[list[Decided], np.ndarray | None]:
        """These envs have stepped. Returns their decisions, and the mask of those that had none, if any."""
        idle, numbers = self.left[ids] == 0, self._note_number[ids]
        decided: list[Decided] = []
        for number in sorted(set(numbers[~idle].tolist())):
            own = ids[rows := np.flatnonzero((numbers == number) & ~idle)]
            decision = self._noted(own)
            decision.action = self.next_actions(own)
            self.left[own] -= 1
            decided.append((None if len(rows) == len(ids) else rows, decision))
        return decided, idle if idle.any() else None

    def _noted(self, ids: np.ndarray) -> Decision:
        if not self._note_number[ids[0]]:
            return Decision(None)
        return take_rows(self._notes[ids[0]], self._layout, self._note_row[ids])

    def saved(self, i: int) -> dict[str, Any] | None:
        if not (left := self.left[i]):
            return None
        noted, actions = self._noted(np.array([i])), [table[[i], -left:] for table in self._actions]
        return {"actions": actions, "extras": noted.extras, "priority": noted.priority}

    def load(self, i: int, saved: dict[str, Any]) -> None:
        actions = [part[:, : self._size] for part in saved["actions"]]
        decision = Decision(self._layout.unflatten(actions), saved["extras"], None, saved["priority"])
        self.put(np.array([i]), decision, actions[0].shape[1])
