"""The state of a runner's envs, or of those under `Actors`: asking the workers for it, and giving it back."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv import states
from vecenv.errors import name_envs
from vecenv.packing import pack_data
from vecenv.resume import version1
from vecenv.resume.journal import INTERRUPTED, NEVER_RESET
from vecenv.resume.layers import name_of
from vecenv.resume.recorder import WITHOUT, Resumption, unsaved_reason
from vecenv.runner import inputs
from vecenv.runner.calls import Calls
from vecenv.runner.dispatcher import Dispatcher
from vecenv.runner.jobs import Job, Posts
from vecenv.workers.base import Worker
from vecenv.workers.protocol import Request, ResetArgs, Verb
from vecenv.workers.results import SPARE

_KIND = "VectorEnv"


class Restored(NamedTuple):
    unresumable_reasons: list[str | None]  # None for each env that is where it was
    infos: list[dict[Any, Any]]
    warning: str | None

    @property
    def exact(self) -> np.ndarray:
        return np.array([reason is None for reason in self.unresumable_reasons])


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
        """`within_call` says that the caller is a signal handler, in the midst of another call."""
        dispatcher = self._dispatcher
        if not dispatcher.unsound():
            dispatcher.require_idle("state_dict", None)
            captured = self._capture(dispatcher.workers, None)
        elif within_call:
            captured = {}
        elif dispatcher.interrupted():
            dispatcher.mend()
            try:
                captured = self._capture(dispatcher.workers, INTERRUPTED)
            finally:
                dispatcher.settle()  # a reset is still owed
        else:
            captured = self._capture(dispatcher.survivors(), INTERRUPTED)
        envs = self._completed(captured)
        if warning := _warning([_loss(env) for env in envs], "will not go on in mid-episode when this state is loaded"):
            warnings.warn(warning, stacklevel=3)
        return self._sealed(envs)

    def save_unasked(self) -> states.State:
        """Only what this process knows of the envs."""
        return self._sealed(self._completed({}))

    def _capture(self, workers: list[Worker], reason: str | None) -> dict[int, dict[str, Any]]:
        ids = [i for worker in workers for i in worker.ids]
        job = self._ask([(worker, Request(Verb.CAPTURE, reason)) for worker in workers])
        return dict(zip(ids, job.unpacked(ids, "its state", "call"), strict=True))

    def _completed(self, captured: Mapping[int, dict[str, Any]]) -> list[dict[str, Any]]:
        log, envs = self._dispatcher.log, []
        for i in self._ids:
            reason = NEVER_RESET if log.never_reset([i]) else f"{INTERRUPTED}, and could not be asked for its state"
            envs.append(captured.get(i, {"unresumable_reason": reason}) | log.saved(i))
        return envs

    def _sealed(self, envs: list[dict[str, Any]]) -> states.State:
        return states.sealed(_KIND, self._identity() | {"resumable": self._options.resumable, "envs": envs})

    def checked(self, state: Any, allow_pickle: bool) -> dict[str, Any]:
        """What `restore` takes. Nothing has changed yet."""
        content, dispatcher = states.opened(_KIND, state, allow_pickle), self._dispatcher
        states.require_same(content, self._identity(), "the receiver")
        if content["version"] == 1:
            content["envs"] = [version1.upgraded(saved, allow_pickle) for saved in content["envs"]]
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
        return content | {"allow_pickle": allow_pickle}

    def restore(self, content: Mapping[str, Any]) -> Restored:
        dispatcher, log, pack = self._dispatcher, self._dispatcher.log, self._dispatcher.backend.pack_argument
        dispatcher.settle()
        resumptions = {}
        for i, saved in enumerate(content["envs"]):
            log.load(i, saved, pack)
            packed, seed = inputs.packed(pack, "state", saved), log.unused_seed(i, spend=False)
            resumptions[i] = Resumption(packed, log.reset_options(i), seed, content["allow_pickle"])
        posts = [(one, Request(Verb.RESTORE, {i: resumptions[i] for i in one.ids})) for one in dispatcher.workers]
        try:
            reasons, infos = zip(*self._ask(posts).unpacked(self._ids, "its info", "call"), strict=True)
        except Exception:
            if not dispatcher.unsound():
                dispatcher.settle()  # some envs are loaded and some are not, so a reset is owed
            raise
        log.note_seeds({i: None for i, reason in enumerate(reasons) if reason != NEVER_RESET})
        for i in (i for i, reason in enumerate(reasons) if reason not in (None, NEVER_RESET)):
            log.unused_seed(i)
        warning = _warning(reasons, "cannot go on in mid-episode, and will start afresh with new seeds")
        return Restored([*reasons], [*infos], warning if content["resumable"] or self._options.resumable else None)

    def fetch(self) -> Job:
        """After `restore`: bring the envs' observations and flags to the result block, as a reset of none does."""
        dispatcher, request = self._dispatcher, Request(Verb.RESET, ResetArgs({}, pack_data(None)))
        job = dispatcher.wait(dispatcher.submit(Job(), [(worker, request) for worker in dispatcher.workers]))
        if self._options.max_restarts:
            dispatcher.log.note_results([i for i in self._ids if not dispatcher.log.never_reset([i])], SPARE, False, ())
        return job

    def _ask(self, posts: Posts) -> Job:
        return self._dispatcher.wait(self._dispatcher.submit(Job(), posts))


def _loss(env: Mapping[str, Any]) -> str | None:
    """What the one who takes a state must be told of an env. Without `resumable`, no episode was to go on."""
    if env["unresumable_reason"] != WITHOUT:
        return env["unresumable_reason"]  # type: ignore[no-any-return]
    return unsaved_reason(env["snapshot"]["unsaved"])


def _warning(reasons: Sequence[str | None], what: str) -> str | None:
    envs: dict[str, list[int]] = {}
    for i, reason in enumerate(reasons):
        if reason not in (None, NEVER_RESET):
            envs.setdefault(str(reason), []).append(i)
    if not envs:
        return None
    return (
        f"{name_envs(sorted(i for ids in envs.values() for i in ids))} {what} "
        f"({'; '.join(f'{name_envs(ids)}: {reason}' for reason, ids in envs.items())}). An env or a wrapper with "
        "state_dict and load_state_dict methods saves itself. `vecenv check` says whether an env can be resumed exactly"
    )
