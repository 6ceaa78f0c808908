"""Follows all that a group does to its envs, so that they can be saved at any step and brought back.

An env whose snapshot covers everything is simply put back. One with a simulator that cannot be looked into is put back
to a checkpoint, played forward from the journal, compared, and then given the snapshot too. So are the envs of a
worker that has crashed. A checkpoint is taken just before a reset, but only so often that it costs next to nothing.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from vecenv.data import codec, states
from vecenv.data.layout import Layout
from vecenv.data.packing import Packed, Packer, snapshot, unpack
from vecenv.data.tensors import to_numpy
from vecenv.resume import layers, version1
from vecenv.resume.journal import (
    INTERRUPTED,
    NEVER_RESET,
    RESTARTING,
    Checkpoint,
    Journal,
    Record,
    RecordedCall,
    leaves_of,
)
from vecenv.resume.tracked import TrackedEnv, opened

WITHOUT = "was saved without resumable=True"
_DIFFERENT = "did not come back the same"
_CHECKPOINT_SHARE = 1 / 200  # of a worker's time
# Calls that change nothing, or that must not be made again.
_UNRECORDED = frozenset({"render", "close", "has_wrapper_attr", "get_wrapper_attr", "state_dict"})


class Position(NamedTuple):
    """An env's last result."""

    obs: Any
    reward: Any = 0.0
    terminated: bool = False
    truncated: bool = False
    info: Any = None


class Resumption(NamedTuple):
    """What an env is loaded from."""

    saved: Packed  # its part of a state
    reset_options: Packed | None
    seed: int  # for a fresh episode, should it not come back
    allow_pickle: bool
    harmful: bool = False  # an attempt to bring it back has ended a worker


class Group(Protocol):
    """What a recorder needs of an env group. `k` is an env's row in it."""

    ids: range
    observations: Layout
    actions: Layout
    reset_options: list[Packed | None]

    def use(self, k: int, phase: str) -> Any: ...
    def discard(self, k: int) -> Any: ...
    def position(self, k: int) -> Position | None: ...
    def place(self, k: int, position: Position | None) -> None: ...
    def start_episode(self, k: int, seed: int) -> None: ...


class _NotResumed(Exception):
    """Its text says why."""


class Recorder:
    def __init__(self, group: Group, most_steps: int, pack: Packer, remote: bool, copied: bool) -> None:
        """`most_steps` is 0 without `resumable`. With `copied`, the parent keeps a copy of the journal."""
        self._group, self._ids, self._pack, self._remote = group, group.ids, pack, remote
        self.resumable = most_steps > 0
        self.journal = Journal(group.ids, most_steps, copied and self.resumable)
        self._envs: dict[int, TrackedEnv] = {}
        self.to_watch: set[int] = set()  # the envs whose next step goes through `watch`

    # What the group reports

    def constructed(self, k: int, env: Any) -> None:
        self._envs[k] = TrackedEnv(env, self.resumable)
        self.to_watch.discard(k)

    def assigned(self, k: int, name: str, assign: Callable[..., None], value: Packed) -> None:
        self._envs[k].note_assignment(call := RecordedCall("set", name, value, assign=assign))
        if self.resumable:
            self.journal.add_call(self._ids[k], call)

    @contextlib.contextmanager
    def calling(self, k: int, name: str, arguments: Packed) -> Iterator[None]:
        """Around a call of an env's method."""
        before, kind = self._envs[k].scalars(), "effects"
        try:
            yield
            kind = "call"
        finally:
            if name not in _UNRECORDED and not name.startswith("__"):
                effects = [(*at, now) for at, now in self._envs[k].scalars().items() if before.get(at, ()) is not now]
                self.journal.add_call(self._ids[k], call := RecordedCall(kind, name, arguments, effects=effects))
                if self.resumable:
                    self._envs[k].note_call(call)

    def reset(self, k: int, seed: int | None, options: Packed | None, in_place_of_step: bool) -> Any:
        """Under `resumable`, this resets the env for the group, with a seed for each episode."""
        i, tracked = self._ids[k], self._envs[k]
        record = self.journal[i]
        seed, episode = (record.seed, record.episode + 1) if seed is None else (seed, 0)
        self.journal.add_reset(i, seed, episode, options, in_place_of_step)
        try:
            if time.perf_counter() < record.checkpoint_due:
                return tracked.env.reset(seed=record.calls[-1][1].seed, options=opened(options))
            return self._reset_with_checkpoint(k, options)
        except BaseException:
            self.journal.forget([i], INTERRUPTED)
            raise

    def _reset_with_checkpoint(self, k: int, options: Packed | None) -> Any:
        i, tracked, started = self._ids[k], self._envs[k], time.perf_counter()
        record = self.journal[i]
        taken, unsaved = tracked.tracker.take_with_unsaved()
        checkpoint = self._checkpoint(tracked, taken)
        cost = time.perf_counter() - started
        with tracked.outside.observing(reset=True, alone=self._alone()):
            result, seeded = tracked.reset(tracked.env, record.episode_seed(), options)
        # A wrapper that ends an episode at each lost life lets the game go on. Then the simulator was not cleared.
        if seeded or not (tracked.takes_seeds and (unsaved or tracked.hidden_simulator)):
            started = time.perf_counter()
            reason = unsaved_reason(tracked.lasting(unsaved) if checkpoint else ["a state_dict() that does not pickle"])
            self.journal.add_checkpoint(i, checkpoint, reason)
            self.journal.add_reset(i, record.seed, record.episode, options, False)
            cost += time.perf_counter() - started
            record.checkpoint_due = started + cost * len(self._ids) / _CHECKPOINT_SHARE
        self.to_watch.add(k)
        return result

    def _checkpoint(self, tracked: TrackedEnv, taken: Any, result: Any = None) -> Checkpoint | None:
        with contextlib.suppress(Exception):
            assignments = list(tracked.assignments.values())
            return Checkpoint(self._pack(taken), assignments, tracked.was_reset, result and self._pack(result))
        return None

    def watch(self, rows: Iterable[int]) -> None:
        """These envs are about to take a step."""
        for k in self.to_watch.intersection(rows):
            self._envs[k].watch_next_step(self._alone())
            if self._envs[k].steps_to_watch <= 0:
                self.to_watch.discard(k)

    def _alone(self) -> bool:
        """Whether a draw from a global stream can only be an env's."""
        return self._remote or threading.active_count() == 1

    def interrupted(self) -> None:
        """The envs may not have been given all that the journal says."""
        self.journal.forget(self._ids, INTERRUPTED)

    def annotate(self, actor_states: Sequence[Any]) -> None:
        """For an actor, whose parent sees no observations: what it needs beside the journal to bring the envs back."""
        for k, (i, actor_state) in enumerate(zip(self._ids, actor_states, strict=True)):
            position = self._group.position(k)
            self.journal.annotate(i, position and self._digest(position.obs), actor_state)

    def _digest(self, obs: Any) -> int:
        return states.digest(self._group.observations, obs)

    # Saving

    def save(self, k: int, reason: str | None) -> dict[str, Any]:
        """The env's part of a state. `reason` says why its episode must not go on."""
        env, position = self._group.use(k, "call"), self._group.position(k)
        tracked, record = self._envs[k], self.journal[self._ids[k]]
        taken = tracked.tracker.take()
        saved = {"name": layers.name_of(env), "snapshot": taken, "was_reset": position is not None}
        if not self.resumable:
            return saved | {"unresumable_reason": WITHOUT if position else NEVER_RESET}
        self.journal.bound(record)
        saved |= {"seed": record.seed, "episode": record.episode}
        played = bool(taken["unsaved"]) or tracked.hidden_simulator
        if not reason and position and (names := tracked.outside.changed()):
            reason = f"depends on {_listed(names)}, which no env can save as its own"
        if position is None or (played and record.unresumable_reason):
            reason = record.unresumable_reason or RESTARTING
        if reason or position is None:
            return saved | {"unresumable_reason": reason}
        return saved | {
            "unresumable_reason": None,
            "journal": record.saved() if played else None,
            "obs": self._group.observations.flatten(snapshot(position.obs)),
            "reward": position.reward,
            "flags": (position.terminated, position.truncated),
            "info": {key: snapshot(value) for key, value in position.info.items() if codec.is_plain([key, value])},
        }

    # Bringing back

    def load(self, k: int, resumption: Resumption) -> tuple[str | None, dict[Any, Any]]:
        """Returns why the env is not where it was, if it is not, and its last info."""
        saved, i = opened(resumption.saved), self._ids[k]
        self._group.place(k, None)
        self._group.reset_options[k] = resumption.reset_options
        record = Record(**{name: saved[name] for name in ("seed", "episode") if name in saved})
        reason = saved["unresumable_reason"]
        if not (reason or self.resumable):
            reason = "was loaded into envs without resumable=True"
        elif not reason and resumption.harmful:
            reason = "ended its worker as it was loaded"
        if self.resumable and (self._tracked(k).assignments or ("version1" in saved and self._envs[k].was_reset)):
            self._group.discard(k)  # what was done to it may lie where no snapshot reaches
        position = None
        if not reason:
            used = self._tracked(k).was_reset
            position, reason = self._attempt(k, self._resume, record, saved, resumption.allow_pickle)
            if reason and used:
                self._group.discard(k)
                position, reason = self._attempt(k, self._resume, record, saved, resumption.allow_pickle)
        if position is not None:
            self.journal.replace(i, record)
            self._group.place(k, position)
        else:
            self.journal.replace(i, Record(record.seed, record.episode, unresumable_reason=reason))
            self._put_back_what_lasts(k, saved, resumption.seed)
            if reason != NEVER_RESET:
                self._group.start_episode(k, resumption.seed)
        position = self._group.position(k)
        return reason, position.info if position else {}

    def _attempt(self, k: int, way: Callable[..., Position], *arguments: Any) -> tuple[Position | None, str | None]:
        try:
            return way(k, *arguments), None
        except _NotResumed as error:
            return None, str(error)
        except Exception as error:
            self._group.discard(k)  # the next use builds another
            return None, f"raised {error!r} on the way back"

    def _tracked(self, k: int) -> TrackedEnv:
        self._group.use(k, "call")
        return self._envs[k]

    def _assignments(self, saved: dict[str, Any]) -> list[RecordedCall]:
        return [RecordedCall("set", name, self._pack(value)) for name, value in saved["attributes"].items()]

    def _put_back_what_lasts(self, k: int, saved: dict[str, Any], seed: int) -> None:
        tracked = self._tracked(k)
        if "version1" in saved:
            version1.put_back_what_lasts(tracked, saved["version1"])
        elif "snapshot" in saved:
            first = seed if saved["was_reset"] else None
            tracked.restore(saved["snapshot"], self._assignments(saved), first, settings=False)
        else:
            for call in self._assignments(saved):
                tracked.repeat(call)

    def _resume(self, k: int, record: Record, saved: dict[str, Any], allow_pickle: bool) -> Position:
        tracked = self._tracked(k)
        if "version1" in saved:
            return self._resume_version1(k, record, saved["version1"])
        taken = saved["snapshot"]
        if (own := list(tracked.tracker.roots)) != list(taken["roots"]):
            raise _NotResumed(f"has the layers {own}, but was saved with {list(taken['roots'])}")
        obs = self._group.observations.unflatten(saved["obs"])
        if saved["journal"] is None:
            missed = tracked.restore(taken, self._assignments(saved), record.seed)
            record.checkpoint, record.unresumable_reason = self._checkpoint(tracked, taken, (obs, saved["info"])), None
        else:
            record.load(saved["journal"], self._pack, allow_pickle)
            tracked.outside.simulator |= not taken["unsaved"]
            with layers.without_recorders(tracked.env):
                self._replay(k, record, self._digest(obs), saved["reward"])
            missed = tracked.restore(taken, (), None, settings=False, reuse=True)
        if missed:
            raise _NotResumed(f"is not made as it was, in {_listed(missed)}")
        layers.restart_clocks(layers.of(tracked.env))
        return Position(obs, saved["reward"], saved["flags"][0], saved["flags"][1], saved["info"])

    def _resume_version1(self, k: int, record: Record, saved: dict[str, Any]) -> Position:
        tracked = self._envs[k]
        if "obs" in saved and saved["gap"]:
            if reason := version1.ask(tracked, saved, record.episode_seed()):
                raise _NotResumed(reason)
            position = Position(self._group.observations.unflatten(saved["obs"]), info={})
            record.forget(saved["gap"])
        else:
            version1.prepare(tracked, saved, record, self._pack)
            record.checkpoint = self._checkpoint(tracked, tracked.tracker.take())
            position = self._replay(k, record, saved["digest"], saved["reward"])
            version1.finish(tracked, saved)
        return position._replace(reward=saved["reward"], terminated=saved["flags"][0], truncated=saved["flags"][1])

    def _rewind(self, k: int, record: Record) -> Any:
        start, assignments, was_reset, result = record.checkpoint  # type: ignore[misc]
        self._tracked(k).restore(unpack(start), assignments, record.seed if was_reset else None, settings=False)
        return opened(result)

    def _replay(self, k: int, record: Record, digest: int, reward: Any = None) -> Position:
        """No observation is written to the block, which may hold results that the caller has yet to read."""
        group, tracked, done, same = self._group, self._tracked(k), 0, False
        (obs, info), paid = self._rewind(k, record) or (None, {}), None
        for until, call in (*record.calls, (len(record.actions), None)):
            for action in record.actions[done:until]:
                action = group.actions.unflatten(snapshot(list(leaves_of(action))))
                obs, paid, _, _, info = group.use(k, "step").step(action)
            if (done := until) == len(record.actions):  # before and after a call, which may change the env's array
                same = same or obs is None or self._digest(obs) == digest
            if call is not None and call.kind == "reset":
                (obs, info), _ = tracked.reset(group.use(k, "reset"), call.seed, call.value)
                paid, same = None, False
            elif call is not None:
                self._tracked(k).repeat(call)
        if same and (paid is None or reward is None or _same_reward(paid, reward)):
            return Position(obs, 0.0 if paid is None else paid, info=info)
        reason = "came back with another reward" if same else _DIFFERENT
        calls = [*tracked.assignments.values(), *(call for _, call in record.calls)]
        if skipped := sorted({call.name for call in calls if call.kind == "effects"}):
            reason += f" without the calls of {_listed(skipped)}, which only allow_pickle=True makes again"
        raise _NotResumed(reason)

    def recover(self, k: int, record: Record, last: Position | None) -> None:
        """For an env that has been discarded. If it only shared a worker that was lost, play it back to `last`."""
        i = self._ids[k]
        if last is not None and not record.unresumable_reason:
            position, _ = self._attempt(k, self._replay, record, record.digest or self._digest(last.obs))
            if position is not None:
                self.journal.replace(i, record)
                self._group.place(k, position._replace(terminated=last.terminated, truncated=last.truncated))
                return
        elif record.checkpoint and record.unresumable_reason != RESTARTING:
            self._attempt(k, self._rewind, record)
        self.journal.replace(i, Record(unresumable_reason=RESTARTING))


def _same_reward(paid: Any, saved: Any) -> bool:
    return np.array_equal(np.ravel(np.asarray(to_numpy(paid), np.float64)), np.ravel(saved), equal_nan=True)


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(paths[:5]) + (f" and {len(paths) - 5} more" if len(paths) > 5 else "")


def unsaved_reason(paths: Sequence[str]) -> str | None:
    return f"has state that cannot be saved, in {_listed(paths)}" if paths else None
