"""The state of `Actors`: a runner's and a collector's parts, fetched from the workers, the policies and the weights."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import warnings
from collections.abc import Mapping
from typing import Any

from vecenv.collection import resuming
from vecenv.collection.actors.messages import LoadActor, SavedActor
from vecenv.collection.actors.requests import ask_each
from vecenv.collection.actors.scheduler import Scheduler
from vecenv.collection.actors.weights import WeightSet, WeightStore
from vecenv.data import codec, states
from vecenv.errors import name_envs
from vecenv.resume.snapshots import Node
from vecenv.runner.dispatcher import Dispatcher
from vecenv.runner.states import EnvStates

Actors = dict[tuple[int, int], SavedActor]  # by the ends of their slices of the envs
_DETAIL = Node._fields.index("detail")


class ActorStates:
    def __init__(self, dispatcher: Dispatcher, scheduler: Scheduler, envs: EnvStates, weights: WeightStore) -> None:
        self._dispatcher, self._scheduler, self._envs, self._weights = dispatcher, scheduler, envs, weights
        self._loaded_weights: int | None = None  # their checksum, until the next `set_weights`

    def publish(self, weights: WeightSet) -> None:
        """Setting again the weights that a state has just brought is no new version of them."""
        versions, loaded, self._loaded_weights = self._scheduler.deliveries.versions, self._loaded_weights, None
        if loaded is None or states.checksum(codec.encode(weights.load())) != loaded:
            versions.note_new_weights()
        self._weights.publish(weights, versions.current)

    def save(self) -> tuple[dict[str, Any], states.State]:
        """After a failure the actors cannot be asked, and `progress` is None."""
        dispatcher, scheduler, newest = self._dispatcher, self._scheduler, self._weights.newest
        with dispatcher.turns.take():
            scheduler.recover()
            if dispatcher.unsound():
                return self._own_part(at_rest=False), self._envs.save()
            goes_on = scheduler.rest()
            answers = ask_each(dispatcher, "save", [newest.number if newest else 0] * len(dispatcher.workers))
            progress = [one | {"whole": one["whole"] and goes_on} for some, _ in answers for one in some]
            actors = {(w.ids.start, w.ids.stop): one for w, (_, one) in zip(dispatcher.workers, answers, strict=True)}
            saved = self._own_part(at_rest=True) | {"progress": progress, **_packed(actors)}, self._envs.save()
        if (unsaved := _unsaved(actors)) and dispatcher.options.resumable:
            warnings.warn(unsaved, stacklevel=4)
        return saved

    def save_unasked(self) -> tuple[dict[str, Any], states.State]:
        """From within a run, whose requests must be left in flight."""
        return self._own_part(at_rest=False), self._envs.save_unasked()

    def _own_part(self, at_rest: bool) -> dict[str, Any]:
        newest, scheduler = self._weights.newest, self._scheduler
        # Encoded apart, so that weights which need pickle keep nothing else from being loaded without it.
        weights = None if newest is None else [codec.encode(newest.load())]
        saved = {"progress": None, "actors": None, "weights": weights, "seed": scheduler.seed}
        return saved | scheduler.deliveries.saved(at_rest) | {"buffer": resuming.fingerprint(scheduler.buffer)}

    def loader(self, content: Mapping[str, Any], allow_pickle: bool) -> resuming.Loader:
        with self._dispatcher.turns.take():
            self._scheduler.recover()
            envs = self._envs.checked(content["envs"], allow_pickle)
        weights = None
        if content.get("weights") and self._weights.wanted:
            with contextlib.suppress(codec.NeedsPickle):
                weights = self._weights.write(codec.decode(content["weights"][0], allow_pickle))
        return lambda: self._load(content, envs, weights)

    def _load(self, content: Mapping[str, Any], envs: Mapping[str, Any], weights: WeightSet | None) -> list[str]:
        dispatcher, scheduler, actors = self._dispatcher, self._scheduler, _unpacked(content)
        shipped = None if weights is None else weights.shipped()
        with dispatcher.turns.take():
            scheduler.forget()
            restored = self._envs.restore(envs)
            requests = []
            for worker in dispatcher.workers:
                rows, ids = worker.rows, worker.ids
                own = content["progress"] and content["progress"][rows], restored.exact[rows], restored.infos[rows]
                seed = dispatcher.restarts.unused_seed(ids.start, spend=False)
                requests.append(LoadActor(*own, *_saved_for(ids, actors), seed, shipped))
            kept = ask_each(dispatcher, "load", [dispatcher.pool.pack(one) for one in requests])
            remade = {w.ids: one.saved for w, one, same in zip(dispatcher.workers, requests, kept) if not same}  # noqa: B905
            for ids in remade:
                dispatcher.restarts.unused_seed(ids.start)
            mismatch = resuming.other_buffer(scheduler.buffer, content["buffer"])
            notes = [restored.warning, *mismatch, *scheduler.load(content, not mismatch)]
            self._take_weights(content.get("weights"), weights)
        if actors is not None and dispatcher.options.resumable:
            notes += [_unsaved(actors), _remade(remade, len(actors))]
        return [note for note in notes if note]

    def _take_weights(self, saved: list[Any] | None, weights: WeightSet | None) -> None:
        self._loaded_weights = states.checksum(saved[0]) if saved else None
        if weights is not None:
            self._weights.publish(weights, self._scheduler.deliveries.versions.current)
        self._weights.withheld = bool(saved) and weights is None and self._weights.wanted


def _saved_for(ids: range, actors: Actors | None) -> tuple[SavedActor, bool]:
    """And whether one actor had just these envs."""
    if actors is None:
        return SavedActor({}, drew=True), False
    if (ids.start, ids.stop) in actors:
        return actors[ids.start, ids.stop], True
    had = [one for (start, stop), one in actors.items() if start < ids.stop and ids.start < stop]
    return SavedActor({}, any(one.drew for one in had), remembers=any(one.remembers for one in had)), False


def _unsaved(actors: Actors) -> str | None:
    if not (paths := sorted({path for one in actors.values() for path in one.unsaved})):
        return None
    ids = name_envs(i for ends, one in actors.items() if one.unsaved for i in range(*ends))
    return (
        f"the state does not cover {', '.join(paths[:5])}{' and more' if paths[5:] else ''}, where the policy may keep "
        f"something of its episodes, so {ids} start fresh ones after a load. Give the policy a state_dict method of "
        "its own, whose result its load_state_dict takes"
    )


def _remade(remade: Mapping[range, SavedActor], num_workers: int) -> str | None:
    if not remade:
        return None
    cut = [i for ids, saved in remade.items() if saved.remembers for i in ids]
    loss = f"{name_envs(cut)} start fresh episodes" if cut else "their random draws differ from the unbroken run's"
    return (
        f"the policies of {name_envs(i for ids in remade for i in ids)} are made anew with unused seeds, so {loss}. "
        f"Policies go on only with num_workers={num_workers} and the same make_policy, though what they keep through "
        "initial_state does with any"
    )


def _packed(actors: Actors) -> dict[str, Any]:
    """Their policies mostly hold the same weights, so each array is kept once, under its digest."""
    arrays: dict[str, Any] = {}
    for node in _array_nodes(actors):
        digest = hashlib.sha256(pickle.dumps(node[_DETAIL])).hexdigest()
        arrays[digest], node[_DETAIL] = node[_DETAIL], digest
    return {"actors": {ends: one._asdict() for ends, one in actors.items()}, "arrays": arrays}


def _unpacked(content: Mapping[str, Any]) -> Actors | None:
    if (streams := content.get("policies")) is not None:  # version 1
        return {ends: SavedActor(one, bool(one)) for ends, one in streams.items()}
    if content.get("actors") is None:
        return None
    actors = {ends: SavedActor(**one) for ends, one in content["actors"].items()}
    for node in _array_nodes(actors):
        node[_DETAIL] = content["arrays"][node[_DETAIL]]
    return actors


def _array_nodes(actors: Actors) -> list[list[Any]]:
    nodes = [node for one in actors.values() if one.policy for node in one.policy["snapshot"]["nodes"]]
    return [node for node in nodes if Node(*node).kind in ("array", "tensor")]
