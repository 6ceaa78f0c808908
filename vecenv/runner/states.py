"""The state of a runner's envs, or of those under `Actors`: asking the workers for it, and giving it back."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vecenv import states
from vecenv.errors import name_envs
from vecenv.packing import pack_data
from vecenv.runner import inputs
from vecenv.runner.calls import Calls
from vecenv.runner.dispatcher import Dispatcher
from vecenv.runner.jobs import Job
from vecenv.workers.protocol import Request, ResetArgs, Resumption, Verb
from vecenv.workers.results import SPARE
from vecenv.workers.resuming.groups import name_of
from vecenv.workers.resuming.journal import NEVER_RESET, Order, saved_orders

_KIND = "VectorEnv"
_WITHOUT = "was saved without resumable=True"


class Restored(NamedTuple):
    gaps: list[str | None]  # for each env that is not where it was, the reason
    infos: list[dict[Any, Any]]
    warning: str | None

    @property
    def exact(self) -> np.ndarray:
        return np.array([gap is None for gap in self.gaps])


class EnvStates:
    """The caller holds the dispatcher's turn."""

    def __init__(self, dispatcher: Dispatcher, calls: Calls, owner: Any) -> None:
        """`owner` has the single spaces. No reference to it is kept."""
        self._dispatcher, self._calls, self._options = dispatcher, calls, dispatcher.backend.options
        self._ids = range(dispatcher.num_envs)
        self._spaces = owner.single_observation_space, owner.single_action_space, owner.single_reward_space.shape

    def _identity(self) -> dict[str, Any]:
        observations, actions, reward_shape = self._spaces
        return {
            "num_envs": len(self._ids),
            "observation_space": states.described(observations),
            "action_space": states.described(actions),
            "reward_shape": reward_shape,
            "autoreset_mode": self._options.autoreset_mode.value,
        }

    def save(self, within_call: bool = False) -> states.State:
        if self._dispatcher.unsound():
            warnings.warn(
                "an earlier call was interrupted or went wrong, so this state has no open episode and no wrapper's "
                "running statistics. To stop between two steps, have a signal handler set a flag",
                stacklevel=3,
            )
            return self.save_unasked()
        self._dispatcher.require_idle("state_dict", None)
        return self._sealed(self._ask(Verb.CAPTURE, None, "its state"))

    def save_unasked(self) -> states.State:
        """Only what this process knows of the envs."""
        log, gap = self._dispatcher.log, "was interrupted or had failed when the state was taken"
        return self._sealed([{"gap": NEVER_RESET if log.never_reset([i]) else gap} for i in self._ids])

    def _sealed(self, captured: list[dict[str, Any]]) -> states.State:
        log, envs = self._dispatcher.log, []
        for i, env in enumerate(captured):
            orders = [Order("set", name, value) for name, (_, value) in log.attributes(i).items()]
            envs.append({"gap": _WITHOUT, "standing": saved_orders(orders)} | env | log.saved(i))
        return states.sealed(_KIND, self._identity() | {"resumable": self._options.resumable, "envs": envs})

    def checked(self, state: Any, allow_pickle: bool) -> dict[str, Any]:
        """What `restore` takes. Nothing has changed yet."""
        content, dispatcher = states.opened(_KIND, state, allow_pickle), self._dispatcher
        states.require_same(content, self._identity(), "the receiver")
        if interrupted := dispatcher.interrupted():
            dispatcher.mend()
        try:
            dispatcher.require_idle("load_state_dict", None)
            names = self._calls.apply(None, "load_state_dict", name_of)
        finally:
            if interrupted:
                dispatcher.settle()  # a reset is still owed
        for i, (name, saved) in enumerate(zip(names, content["envs"], strict=True)):
            if saved.get("name", name) != name:
                raise ValueError(f"state is of {saved['name']}, but env {i} here is {name}. Nothing was loaded")
        return content

    def restore(self, content: Mapping[str, Any]) -> Restored:
        dispatcher, log, pack = self._dispatcher, self._dispatcher.log, self._dispatcher.backend.pack_argument
        dispatcher.settle()
        resumptions = {}
        for i, saved in enumerate(content["envs"]):
            orders = [*saved["standing"], *(order[1:] for order in saved.get("orders", ()))]
            log.load(i, saved, {name: pack(value) for kind, name, value in orders if kind == "set"}, pack)
            packed = inputs.packed(pack, "state", saved)
            resumptions[i] = Resumption(packed, log.reset_options(i), log.unused_seed(i, spend=False))
        try:
            gaps, infos = zip(*self._ask(Verb.RESTORE, resumptions, "its info"), strict=True)
        except Exception:
            if not dispatcher.unsound():
                dispatcher.settle()  # some envs are loaded and some are not, so a reset is owed
            raise
        log.note_seeds({i: None for i, gap in enumerate(gaps) if gap != NEVER_RESET})
        for i in (i for i, gap in enumerate(gaps) if gap not in (None, NEVER_RESET)):
            log.unused_seed(i)
        return Restored([*gaps], [*infos], _warning(gaps) if content["resumable"] or self._options.resumable else None)

    def fetch(self) -> Job:
        """After `restore`: bring the envs' observations and flags to the result block, as a reset of none does."""
        dispatcher, request = self._dispatcher, Request(Verb.RESET, ResetArgs({}, pack_data(None)))
        job = dispatcher.wait(dispatcher.submit(Job(), [(worker, request) for worker in dispatcher.workers]))
        if self._options.max_restarts:
            dispatcher.log.note_results([i for i in self._ids if not dispatcher.log.never_reset([i])], SPARE, False, ())
        return job

    def _ask(self, verb: Verb, each: Mapping[int, Any] | None, what: str) -> list[Any]:
        dispatcher = self._dispatcher
        posts = [(worker, Request(verb, each and {i: each[i] for i in worker.ids})) for worker in dispatcher.workers]
        return dispatcher.wait(dispatcher.submit(Job(), posts)).unpacked(self._ids, what, "call")


def _warning(gaps: Any) -> str | None:
    reasons: dict[str, list[int]] = {}
    for i, gap in enumerate(gaps):
        if gap not in (None, NEVER_RESET):
            reasons.setdefault(gap, []).append(i)
    if not reasons:
        return None
    return (
        f"{name_envs(sorted(i for ids in reasons.values() for i in ids))} cannot go on in mid-episode, and will start "
        f"afresh with new seeds ({'; '.join(f'{name_envs(ids)}: {gap}' for gap, ids in reasons.items())}). "
        "`vecenv check` says whether an env can be resumed exactly"
    )
