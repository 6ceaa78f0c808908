"""A slice of the envs, as a worker steps it. Only a group calls an env, resets one, or says what a step was."""

from __future__ import annotations

import random
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vecenv.data import infos
from vecenv.data.layout import Misfit
from vecenv.data.packing import Packed, Packer, Unsendable, pack_copy, pack_data, pack_for_parent, pack_of_env, unpack
from vecenv.envs import rewards
from vecenv.envs.arguments import ActionPart, Call, Ids, RebuildSpec, ResetArgs, Result, Rules
from vecenv.envs.results import ResultBlock
from vecenv.failures import Failure, read_mark
from vecenv.resume.recorder import Resumption


class Group(ABC):
    """Its methods take env ids. Within it, `k` is an env's row. An env's exception is returned as a failure."""

    batched = False  # whether its envs can only be reset and stepped all together
    concurrent = False  # whether they run side by side. It then has the `start` and `wait` of a `WaitingGroup`

    def __init__(self, ids: range, rules: Rules, status: Any, remote: bool) -> None:
        """`status[0]` gets the mark of the env and phase that it is in. `remote`: this process is not the caller's."""
        self.ids, self._rules, self._status, self._remote = ids, rules, status, remote
        self._rows, self.autoreset_mode = range(len(ids)), rules.autoreset_mode
        self.copies_journal = rules.keep_going and rules.most_steps > 0  # to the parent, with each reply
        self._pack: Packer = pack_for_parent if remote and not rules.hosted_policy else pack_copy
        self._pack_value: Packer = pack_for_parent if remote else pack_data
        self.advice: dict[str, str] = {}  # warnings for the user, by topic, until they have been reported

    @abstractmethod
    def build(self) -> Result:
        """Construct the envs. Each value is a `Description`, or None where it equals the first env's."""

    def attach(self, block: ResultBlock, rows: slice) -> None:
        """Write results to, and read actions from, these rows of the block."""
        self._block, self._own = block, rows
        self.observations, self.actions = block.plan.observations, block.plan.actions
        self._columns = [[column[rows] for column in columns] for columns in block.columns]

    @abstractmethod
    def reset(self, ids: Ids, slot: int, args: ResetArgs) -> Result:
        """Observations go to this slot of the block. The values are packed infos."""

    @abstractmethod
    def step(
        self, ids: Ids, slot: int, parts: Sequence[ActionPart] | None, timed: bool = False, hold: bool = False
    ) -> Result | None:
        """As `reset`. `parts` are the actions, or None for envs just rebuilt. If `timed`, it says when it ended.

        With `hold`, an env whose episode ends is not reset in this step, whatever the mode.
        """

    @abstractmethod
    def apply(self, ids: Ids, call: Call) -> Result: ...

    @abstractmethod
    def set_reset_options(self, options: Mapping[int, Packed | None]) -> Result:
        """For the envs' later autoresets."""

    @abstractmethod
    def rebuild(self, specs: Mapping[int, RebuildSpec]) -> None:
        """Discard envs. Each is built again by the next call for it, which then owns any failure to do so."""

    @abstractmethod
    def close(self) -> list[Failure]: ...

    @abstractmethod
    def capture(self, reason: str | None) -> Result:
        """Each env's part of a state. `reason` says why its episode must not go on."""

    @abstractmethod
    def restore(self, envs: Mapping[int, Resumption]) -> Result:
        """Each value is why that env is not where it was, or None, and its info. A reset of none then gives its obs."""

    @property
    def normalised(self) -> list[int]:
        """The rows of the envs whose rewards are normalised. Only those have their `unscaled` rewards written."""
        return []

    # A group that keeps no journal leaves these as they are

    def new_journal_entries(self) -> Any:  # noqa: B027
        """For the parent's copy of the journal. Each is given once."""

    def interrupted(self) -> None:  # noqa: B027
        """A method was left by an interrupt."""

    def annotate(self, actor_states: Sequence[Any]) -> None:  # noqa: B027
        """Put an actor's state for each env into the journal."""

    def played_back(self, env_id: int) -> bool:
        """After `rebuild`, whether the env is where it was."""
        return False

    # For subclasses

    def _rows_of(self, ids: Iterable[int] | None) -> Sequence[int]:
        return self._rows if ids is None else [i - self.ids.start for i in ids]

    def _action_columns(self, rows: Sequence[int], parts: Sequence[ActionPart]) -> list[Iterable[Any]]:
        """For each leaf, a copy of these rows' actions."""
        columns: list[Iterable[Any]] = []
        for index, part in enumerate(parts):
            if isinstance(part, str):
                shared = self._block.actions(index, part)[self._own]
                columns.append(shared.copy() if rows is self._rows else shared[rows])
            elif part[0] is None:
                columns.append(unpack(part[1]))
            else:
                shape = (len(rows), *self.actions.leaves[index].shape)
                columns.append(np.ndarray(shape, part[0], part[1]).copy())
        return columns

    def _kept(self, info: Any) -> dict[Any, Any]:
        if type(info) is not dict:
            if not isinstance(info, Mapping):
                raise TypeError(f"info must be a dict, got {info!r}")
            info = dict(info)
        keys = self._rules.info_keys
        if keys is not None:
            info = {key: value for key, value in info.items() if key in keys}
        if self._rules.keep_going and "restarted" in info:
            raise Refusal(
                "info['restarted'] is how max_restarts marks a rebuilt env. Rename it, or drop it with info_keys"
            )
        return info  # type: ignore[no-any-return]

    def _each(self, rows: Sequence[int], work: Callable[[int], Any], what: str, doing: str = "") -> Result:
        """The value of `work` for each row, up to the first that fails."""
        values = {}
        for k in rows:
            try:
                values[self.ids[k]] = pack_of_env(self._pack_value, work(k), self.ids[k], what)
            except Exception as error:
                return Result(values, failures=(self._failure(k, error, doing),))
        return Result(values)

    def _result(self, slot: int, rows: Sequence[int], notes: Any, failures: list[Failure], phase: str) -> Result:
        """Of a reset or a step. `notes` are the infos, as `_packed_infos` takes them."""
        self._status[0] = 0
        try:
            objects = {
                index: [
                    pack_of_env(self._pack, column[k], self.ids[k], f"the observation {leaf.name}".strip())
                    for k in rows
                ]
                for index, (leaf, column) in enumerate(zip(self.observations.leaves, self._columns[slot], strict=True))
                if not leaf.fixed
            }
            return Result(self._packed_infos(notes), objects, tuple(failures), time.perf_counter())
        except Unsendable as error:
            return Result(failures=(*failures, Failure.unsendable(error, phase)))

    def _packed_infos(self, notes: Any) -> Any:
        """From a list of infos, each with its env's id."""
        return infos.pack(notes, self._pack)

    def _failure(self, k: int | None, error: Exception, doing: str = "") -> Failure:
        """Of one row, or with None of all."""
        ids, phase = [*self.ids] if k is None else [self.ids[k]], read_mark(self._status[0])[1].label
        if isinstance(error, Unsendable):
            return Failure.unsendable(error, phase)
        if isinstance(error, Refusal):
            return Failure.named(str(error), ids, phase)
        if isinstance(error, Misfit):
            what = "reward" if isinstance(error, rewards.RewardMisfit) else "observation"
            return Failure(error.named(what, ids, phase), ids, phase, ours=True)
        return Failure(error, ids, phase, doing)


class Refusal(Exception):
    """Of an env's result. It becomes an `EnvError` with this text, since no restart would help."""


def seed_global_streams(seed: int) -> None:
    """For envs that draw from Python's, NumPy's or torch's own generator. Only in a process that is a worker."""
    own = int(np.random.SeedSequence(seed, spawn_key=(1,)).generate_state(1)[0])  # an env may use `seed` as it is
    random.seed(own)
    np.random.seed(own)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(own)
