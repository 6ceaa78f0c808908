"""The state of `Actors`: a runner's and a collector's parts, fetched from the workers, and the policies' streams."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from vecenv import states
from vecenv.collection import resuming
from vecenv.collection.actors.messages import LoadActor
from vecenv.collection.actors.scheduler import Scheduler
from vecenv.errors import name_envs
from vecenv.runner.dispatcher import Dispatcher, Job
from vecenv.runner.states import EnvStates
from vecenv.workers.protocol import Request, Verb


class ActorStates:
    def __init__(self, dispatcher: Dispatcher, scheduler: Scheduler, envs: EnvStates) -> None:
        self._dispatcher, self._scheduler, self._envs = dispatcher, scheduler, envs

    def save(self) -> tuple[dict[str, Any], states.State]:
        """No step is in hand. After a failure the actors cannot be asked, and `progress` is None."""
        dispatcher, scheduler = self._dispatcher, self._scheduler
        with dispatcher.turns.take():
            scheduler.recover()
            saved: dict[str, Any] = {"progress": None, "policies": None}
            if not dispatcher.unsound():
                goes_on = scheduler.rest()
                progress, streams = zip(*self._ask(Verb.SAVE_ACTOR, [None] * len(dispatcher.workers)), strict=True)
                saved["progress"] = [one | {"whole": one["whole"] and goes_on} for some in progress for one in some]
                slices = [(worker.ids.start, worker.ids.stop) for worker in dispatcher.workers]
                saved["policies"] = dict(zip(slices, streams, strict=True))
            return saved | scheduler.saved() | {"buffer": resuming.fingerprint(scheduler.buffer)}, self._envs.save()

    def save_unasked(self) -> tuple[dict[str, Any], states.State]:
        """From within a run, whose requests must be left in flight."""
        saved = {"progress": None, "policies": None, "buffer": resuming.fingerprint(self._scheduler.buffer)}
        return saved | self._scheduler.saved(), self._envs.save_unasked()

    def loader(self, content: Mapping[str, Any], allow_pickle: bool) -> resuming.Loader:
        with self._dispatcher.turns.take():
            self._scheduler.recover()
            envs = self._envs.checked(content["envs"], allow_pickle)
        return lambda: self._load(content, envs)

    def _load(self, content: Mapping[str, Any], envs: Mapping[str, Any]) -> list[str]:
        dispatcher, scheduler = self._dispatcher, self._scheduler
        progress, policies = content["progress"], content["policies"]
        drew = policies is None or any(policies.values())
        with dispatcher.turns.take():
            scheduler.forget()
            restored = self._envs.restore(envs)
            payloads = []
            for worker in dispatcher.workers:
                rows, first = worker.rows, worker.ids.start
                streams = (policies or {}).get((first, worker.ids.stop)) if drew else {}
                seed = dispatcher.log.unused_seed(first, spend=False) if drew else 0
                own = progress and progress[rows], restored.exact[rows], restored.infos[rows]
                payloads.append(dispatcher.backend.pack_argument(LoadActor(*own, streams, seed)))
            kept = self._ask(Verb.LOAD_ACTOR, payloads)
            reseeded = [worker.ids for worker, same in zip(dispatcher.workers, kept, strict=True) if not same]
            for ids in reseeded:
                dispatcher.log.unused_seed(ids.start)
            mismatch = resuming.other_buffer(scheduler.buffer, content["buffer"])
            scheduler.load(content, restored.exact & (not mismatch))
        notes = [restored.warning, *mismatch]
        if reseeded and policies is not None and dispatcher.backend.options.resumable:
            notes.append(
                f"the policies of {name_envs(i for ids in reseeded for i in ids)} are made anew with unused seeds, so "
                f"their random draws differ from the unbroken run's. Those go on only with num_workers={len(policies)} "
                "and the same make_policy"
            )
        return [note for note in notes if note]

    def _ask(self, verb: Verb, payloads: Sequence[Any]) -> list[Any]:
        dispatcher = self._dispatcher
        posts = [(worker, Request(verb, payload)) for worker, payload in zip(dispatcher.workers, payloads, strict=True)]
        job = dispatcher.wait(dispatcher.submit(Job(), posts))
        return job.unpacked([worker.ids.start for worker in dispatcher.workers], "its state", "policy")
