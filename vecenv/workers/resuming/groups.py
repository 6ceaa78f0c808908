"""The env groups that workers run: one that can be saved between episodes, and one that can be at any step."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecenv import states
from vecenv.packing import Packed, pack_data, snapshot, unpack
from vecenv.workers import rewards
from vecenv.workers.env_group import NOTHING, EnvGroup, opened
from vecenv.workers.protocol import ActionPart, Call, Phase, RebuildSpec, Reply, Request, Resumption, Rules
from vecenv.workers.results import SPARE
from vecenv.workers.resuming import layers
from vecenv.workers.resuming.journal import NEVER_RESET, Journal, Order, Record, copied, leaves_of

RESTARTED, _DIFFERENT = "was being restarted", "did not come back the same"
# Calls that change nothing, or that must not be made again.
_UNLOGGED = frozenset({"render", "close", "has_wrapper_attr", "get_wrapper_attr", "state_dict"})

Outcome = tuple[str | None, dict[Any, Any]]  # why an env is not where it was, if it is not; and its last info


def make_group(ids: range, factories: Any, rules: Rules, status: Any, remote: bool) -> Any:
    """What answers a worker's requests: an env group, or the actor that drives it."""
    group = (ResumableGroup if rules.most_steps else SavableGroup)(ids, factories, rules, status, remote)
    served = group if rules.host is None else unpack(rules.host)(group, rules, status, remote)
    return _Reporting(served, group.journal) if isinstance(group, ResumableGroup) and rules.keep_going else served


def name_of(env: Any) -> str:
    inner = env.unwrapped
    return str(getattr(inner.spec, "id", None) or type(inner).__name__)


class SavableGroup(EnvGroup):
    """Its envs go on with a fresh episode, their attributes and their wrappers' running statistics."""

    def capture(self, slot: int, rows: Sequence[int], payload: None) -> Reply | None:
        return self._each(rows, self._captured, "its state", "state_dict")

    def restore(self, slot: int, rows: Sequence[int], envs: Mapping[int, Resumption]) -> Reply | None:
        """Each env's value is an `Outcome`. A reset that names none of them then gives their observations."""
        return self._each(rows, lambda k: self._restored(k, envs[self.ids[k]]), "its info", "load_state_dict")

    def _captured(self, k: int) -> dict[str, Any]:
        env = self._enter(k, Phase.CALL)
        if self._last_obs[k] is NOTHING and k not in self._specs:
            return {"name": name_of(env), "gap": NEVER_RESET}
        return {"name": name_of(env), "layers": layers.save(layers.with_memory(env))}

    def _restored(self, k: int, resumption: Resumption) -> Outcome:
        saved = opened(resumption.saved)
        self._specs.pop(k, None)
        self._never_reset.discard(k)
        self._reset_options[k] = resumption.reset_options
        record = Record.loaded(saved, self._pack_result)
        if resumption.harmful:
            record.forget("ended its worker as it was loaded")
            saved.pop("obs", None)
        return self._resume(k, record, saved, resumption.seed)

    def _resume(self, k: int, record: Record, saved: dict[str, Any], seed: int) -> Outcome:
        gap = record.gap or "was loaded into envs without resumable=True"
        self._obey(k, record.lasting())
        layers.load(layers.with_memory(self._enter(k, Phase.CALL)), saved.get("layers", {}))
        if gap == NEVER_RESET:
            self._settle(k, NOTHING, False, False)
            return gap, {}
        info = self._reset(k, SPARE, Phase.RESET, seed, self._reset_options[k])
        self._settle(k, self._last_obs[k], False, False)
        return gap, info

    def _obey(self, k: int, orders: Sequence[Order]) -> None:
        """Those of earlier episodes. A command may need an episode under way, and then it did not outlast its own."""
        for order in orders:
            with contextlib.suppress(*(Exception,) * (order.kind != "set")):
                self._carry_out(k, order)

    def _carry_out(self, k: int, order: Order) -> None:
        env, value = self._enter(k, Phase.CALL), opened(order.value)
        self._status[1] += 1
        if order.kind == "set":
            order.assign(env, value, order.name)
        elif _is_logged(order.name):
            env.get_wrapper_attr(order.name)(*value[0], **value[1])


class ResumableGroup(SavableGroup):
    """It seeds every episode and keeps a journal, from which an env is played back to where it was."""

    def __init__(self, ids: range, factories: Any, rules: Rules, status: Any, remote: bool) -> None:
        super().__init__(ids, factories, rules, status, remote)
        self.journal = Journal(ids, rules.most_steps, copied=rules.keep_going)
        self._memories: list[layers.Layers] = [{} for _ in ids]
        self._drifts: dict[int, layers.Drift] = {}
        self._first_generators: list[Any] = [None] * len(ids)  # of the envs whose wrappers may skip a reset

    # Keeping the journal

    def step(self, slot: int, rows: Sequence[int], parts: Sequence[ActionPart] | None) -> Reply | None:
        # Before the step, since an env may change its action. A reset in the step's place, or after it, drops it.
        if parts is self._plain[0] and rows is self._rows:
            self.journal.add_actions(self.ids, (self._plain[1].copy(),))
        elif parts is not None:
            ids = self.ids if rows is self._rows else [self.ids[k] for k in rows]
            self.journal.add_actions(ids, snapshot(self._action_columns(rows, parts)))
        return EnvGroup.step(self, slot, rows, parts)

    def _reset(self, k: int, slot: int, phase: Phase, seed: int | None, options: Packed | None) -> dict[Any, Any]:
        i, memory = self.ids[k], None
        record = self.journal[i]
        if k in self._specs:
            self._enter(k, phase)
            seed = self._specs[k].seed if seed is None else seed
        if self._memories[k]:
            self._enter(k, phase)
            with contextlib.suppress(*(Exception,) * (self._last_obs[k] is NOTHING or k in self._specs)):
                memory = self._pack_result(layers.save(self._memories[k]))  # it may have none before a reset
        if seed is None and self._was_seeded(k):
            return self._reset_or_go_on(k, slot, phase, options, memory)
        if seed is None:
            self.journal.begin(i, record.seed, record.episode + 1, options, memory)
        else:
            self.journal.begin(i, seed, 0, options, memory)
        return EnvGroup._reset(self, k, slot, phase, record.episode_seed(), options)  # noqa: SLF001

    def _was_seeded(self, k: int) -> bool:
        first, env = self._first_generators[k], self.envs[k]
        return first is not None and env is not None and env.unwrapped.np_random is not first

    def _reset_or_go_on(
        self, k: int, slot: int, phase: Phase, options: Packed | None, memory: Packed | None
    ) -> dict[Any, Any]:
        """A wrapper that ends an episode at each lost life lets the game go on, and then the seed does not arrive."""
        i, inner = self.ids[k], self.envs[k].unwrapped
        record, generator = self.journal[i], inner.np_random
        try:
            return EnvGroup._reset(self, k, slot, phase, record.episode_seed(1), options)  # noqa: SLF001
        finally:
            if inner.np_random is generator:
                self.journal.prolong(i, options or pack_data(None), phase is Phase.AUTORESET and not self._same_step)
            else:
                self.journal.begin(i, record.seed, record.episode + 1, options, memory)

    def _construct(self, k: int) -> Any:
        env = super()._construct(k)
        self._memories[k] = {} if layers.saves_itself(env.unwrapped) else layers.with_memory(env)
        self._first_generators[k] = env.unwrapped.np_random if layers.may_skip_resets(env) else None
        self._drifts[k] = layers.Drift(env, self._specs[k].attributes if k in self._specs else ())
        return env

    def _call(self, k: int, env: Any, call: Call) -> Any:
        i = self.ids[k]
        if call.arguments is None or not _is_logged(call.name):
            result = super()._call(k, env, call)
            if call.assign is not None:
                self.journal.add_order(i, Order("set", call.name, call.own[i], call.assign))
            return result
        if not callable(attribute := env.get_wrapper_attr(call.name)):
            return attribute
        args, kwargs = opened(call.arguments)
        result = attribute(*args, **kwargs)
        kind = "command" if result is None else "request" if args or kwargs else "query"
        self.journal.add_order(i, Order(kind, call.name, call.arguments))
        return result

    def annotate(self, riders: Sequence[Any]) -> None:
        """For an actor, whose parent sees no observations: what it needs beside the journal to bring the envs back."""
        for i, obs, rider in zip(self.ids, self._last_obs, riders, strict=True):
            self.journal.annotate(i, None if obs is NOTHING else states.digest(self._observations, obs), rider)

    # Saving

    def _captured(self, k: int) -> dict[str, Any]:
        record, env = self.journal[self.ids[k]], self._enter(k, Phase.CALL)
        self.journal.bound(record)
        if k in self._specs or self._last_obs[k] is NOTHING:
            return super()._captured(k) | record.saved()
        every = layers.of(env)
        if layers.saves_itself(env.unwrapped):
            (record := copied(record)).forget("has lost its own state_dict")
        saved = record.saved() | {
            "name": name_of(env),
            "flags": (bool(self._terminated[k]), bool(self._truncated[k])),
            "digest": states.digest(self._observations, self._last_obs[k]),
            "reward": self._rewards[k].tolist(),
        }
        if not record.gap:
            saved["drift"] = self._drifts[k].saved()
        if not any(map(layers.saves_itself, every.values())):
            return saved | {"layers": layers.save(self._memories[k])}
        asked = self._asked(env)
        core = None if len(asked) == len(every) else layers.checksum(env.unwrapped)
        obs = self._observations.flatten(snapshot(self._last_obs[k]))
        return saved | {"layers": layers.save(asked), "unsaved": layers.unsaved(asked), "core": core, "obs": obs}

    @staticmethod
    def _asked(env: Any) -> layers.Layers:
        return layers.of(env) if layers.saves_itself(env.unwrapped) else layers.wrappers(env)

    # Bringing back

    def _resume(self, k: int, record: Record, saved: dict[str, Any], seed: int) -> Outcome:
        i = self.ids[k]
        info: dict[Any, Any] = {}
        # The state's orders take the place of these, and a wrapper in mid-game might skip the reset.
        if self.journal[i].standing or self.journal[i].orders or self._was_seeded(k):
            self._close(k)
        gap = record.gap
        if not gap:
            gap, info = self._attempt(k, self._replay, record, saved["digest"], saved["reward"])
        if not gap:
            layers.load(self._memories[k], saved["layers"])
            if "drift" in saved:
                self._drifts[k].load(saved["drift"])
        elif "obs" in saved:
            record.forget(gap)
            gap, info = self._attempt(k, self._ask, record, saved)
        if gap:
            record.forget(gap)
        self.journal.replace(i, record)
        if gap:
            return super()._resume(k, record, saved, seed)
        self._settle(k, self._last_obs[k], *saved["flags"])
        self._rewards[k] = saved["reward"]
        return None, info

    def _attempt(self, k: int, way: Any, *arguments: Any) -> Outcome:
        """An env that does not come back is closed, so the next use builds another."""
        try:
            gap, info = way(k, *arguments)
        except Exception as error:
            gap, info = f"raised {error!r} on the way back", {}
        if gap:
            self._close(k)
        return gap, info

    def _replay(self, k: int, record: Record, digest: int, reward: Any = None) -> Outcome:
        """No observation is written to the block, which may hold results that the caller has yet to read."""
        self._obey(k, record.standing)
        env = self._enter(k, Phase.RESET)
        if record.memory is not None:
            layers.load(self._memories[k], unpack(record.memory))
        later = -sum(order.kind == "reset" for _, order in record.orders)
        obs, info = env.reset(seed=record.episode_seed(later), options=opened(record.options))
        last, done, same, unflatten, status = None, 0, False, self._action_layout.unflatten, self._status
        for until, order in (*record.orders, (len(record.actions), None)):
            self._enter(k, Phase.STEP)
            for action in record.actions[done:until]:
                status[1] += 1  # `env_timeout` is for one step
                obs, last, _, _, info = env.step(unflatten(snapshot(list(leaves_of(action)))))
            if (done := until) == len(record.actions):  # before and after a call, which may change the env's array
                same = same or states.digest(self._observations, obs) == digest
            if order is not None and order.kind == "reset":
                later, last, same = later + 1, None, False
                obs, info = self._enter(k, Phase.RESET).reset(
                    seed=record.episode_seed(later), options=opened(order.value)
                )
            elif order is not None:
                self._carry_out(k, order)
        if not same:
            return _DIFFERENT, {}
        if last is not None:
            last = rewards.conformed(last, self._rewards.shape[1:])
            if reward is not None and not np.array_equal(last, reward, equal_nan=True):
                return "came back with another reward", {}
            self._rewards[k] = last
        self._last_obs[k] = obs
        return None, self._kept(info)

    def _ask(self, k: int, record: Record, saved: dict[str, Any]) -> Outcome:
        """Where only a wrapper has the methods, they may not cover the env beneath, so its attributes are compared."""
        self._obey(k, record.standing)
        env = self._enter(k, Phase.RESET)
        if (asked := self._asked(env)).keys() != saved["layers"].keys():
            return f"has the layers {list(asked)}, but was saved with {list(saved['layers'])}", {}
        if saved["unsaved"]:
            return f"has state that could not be saved, in {', '.join(saved['unsaved'])}", {}
        options = record.options or self._reset_options[k]
        env.reset(seed=record.episode_seed(), options=opened(options))  # wrappers refuse a step before a reset
        self._enter(k, Phase.CALL)
        layers.load(asked, saved["layers"])
        if saved["core"] is not None and saved["core"] != layers.checksum(env.unwrapped):
            return record.gap, {}
        self._last_obs[k] = self._observations.unflatten(saved["obs"])
        return None, {}

    def rebuild(self, slot: int, rows: Sequence[int], specs: Mapping[int, RebuildSpec]) -> Reply | None:
        """An env that comes with its record only shared a worker that was lost. It is played back at once."""
        super().rebuild(slot, rows, specs)
        for k in rows:
            spec, i = self._specs.pop(k), self.ids[k]
            record = spec.record
            if record is not None and not record.gap and spec.last_obs is not None:
                digest = record.digest or states.digest(self._observations, self._last_obs[k])
                if not self._attempt(k, self._replay, record, digest)[0]:
                    self.journal.replace(i, record)
                    self._never_reset.discard(k)
                    self._settle(k, self._last_obs[k], *spec.flags)
                    continue
            self._specs[k] = spec
            standing = [Order("set", name, value, assign) for name, (assign, value) in spec.attributes.items()]
            self.journal.replace(i, Record(standing=standing, gap=RESTARTED))
        return None


class _Reporting:
    """Sends the journal's new entries with each reply, so that the parent's copy outlives this worker."""

    def __init__(self, served: Any, journal: Journal) -> None:
        self._served, self._journal = served, journal
        self.ids, self.envs, self.attach, self.close = served.ids, served.envs, served.attach, served.close

    def handle(self, request: Request) -> Reply | None:
        reply = self._served.handle(request)
        entries, self._journal.outbox = self._journal.outbox, []
        return (reply or Reply())._replace(journal=entries) if entries else reply  # type: ignore[no-any-return]


def _is_logged(name: str) -> bool:
    return name not in _UNLOGGED and not name.startswith("__")
