"""The state of a runner's envs, or of those under `Actors`: asking the workers for it, and giving it back."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv.data import states
from vecenv.errors import name_envs
from vecenv.resume import version1
from vecenv.resume.journal import INTERRUPTED, NEVER_RESET
from vecenv.resume.layers import name_of
from vecenv.resume.recorder import WITHOUT, Resumption, unsaved_reason
from vecenv.runner import inputs
from vecenv.runner.calls import Calls
from vecenv.runner.dispatcher import Dispatcher
from vecenv.runner.jobs import Job
from vecenv.workers.messages import Request
from vecenv.workers.pool import Worker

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
        self._dispatcher, self._calls, self._options = dispatcher, calls, dispatcher.options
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
            dispatcher.settle(reset_owed=False)
            try:
                captured = self._capture(dispatcher.workers, INTERRUPTED)
            finally:
                dispatcher.settle()  # a reset is still owed
        else:
            with dispatcher.survivors() as workers:
                captured = self._capture(workers, INTERRUPTED)
        envs = self._completed(captured)
        if warning := _warning([_loss(env) for env in envs], "will not go on in mid-episode when this state is loaded"):
            warnings.warn(warning, stacklevel=3)
        return self._sealed(envs)

    def save_unasked(self) -> states.State:
        """Only what this process knows of the envs."""
        return self._sealed(self._completed({}))

    def _capture(self, workers: list[Worker], reason: str | None) -> dict[int, dict[str, Any]]:
        ids = [i for worker in workers for i in worker.ids]
        job = self._dispatcher.run(_Capturing([(worker, Request("ask", ("capture", reason))) for worker in workers]))
        return dict(zip(ids, job.unpacked(ids, "its state"), strict=True))

    def _completed(self, captured: Mapping[int, dict[str, Any]]) -> list[dict[str, Any]]:
        restarts, envs = self._dispatcher.restarts, []
        for i in self._ids:
            unasked = f"{INTERRUPTED}, and could not be asked for its state"
            reason = NEVER_RESET if restarts.never_reset([i]) else unasked
            envs.append(captured.get(i, {"unresumable_reason": reason}) | restarts.saved(i))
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
            dispatcher.settle(reset_owed=False)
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
        dispatcher, restarts, pack = self._dispatcher, self._dispatcher.restarts, self._dispatcher.pool.pack
        dispatcher.settle()
        resumptions = {}
        for i, saved in enumerate(content["envs"]):
            restarts.load(i, saved)
            packed, seed = inputs.packed(pack, "state", saved), restarts.unused_seed(i, spend=False)
            resumptions[i] = Resumption(packed, restarts.reset_options(i), seed, content["allow_pickle"])
        posts = [(w, Request("ask", ("restore", {i: resumptions[i] for i in w.ids}))) for w in dispatcher.workers]
        try:
            reasons, infos = zip(*dispatcher.run(_Restoring(posts)).unpacked(self._ids, "its info"), strict=True)
        except Exception:
            if not dispatcher.unsound():
                dispatcher.settle()  # some envs are loaded and some are not, so a reset is owed
            raise
        restarts.note_seeds({i: None for i, reason in enumerate(reasons) if reason != NEVER_RESET})
        for i in (i for i, reason in enumerate(reasons) if reason not in (None, NEVER_RESET)):
            restarts.unused_seed(i)
        warning = _warning(reasons, "cannot go on in mid-episode, and will start afresh with new seeds")
        return Restored([*reasons], [*infos], warning if content["resumable"] or self._options.resumable else None)


class _Capturing(Job):
    tried_once = True


class _Restoring(Job):
    def again(self, request: Request, culprits: list[int], spared: Sequence[int]) -> Request:
        method, envs = request.args
        marked = {i: one._replace(harmful=True) for i, one in envs.items() if i in culprits}
        return Request(request.method, (method, envs | marked))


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
