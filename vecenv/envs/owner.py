"""The env objects of a group: building, calling, swapping and closing them. A subclass resets and steps them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym

from vecenv.data.layout import Layout
from vecenv.data.packing import Packed, unpack
from vecenv.envs import foreign, rewards
from vecenv.envs.arguments import Call, Description, Ids, RebuildSpec, Result, Rules
from vecenv.envs.group import Group
from vecenv.envs.recipes import Recipe, require_fit
from vecenv.failures import Failure, Phase
from vecenv.resume.recorder import Recorder, Resumption
from vecenv.resume.tracked import opened


class EnvOwner(Group):
    def __init__(
        self, ids: range, factories: Callable[[int], Callable[[], Any]], rules: Rules, status: Any, remote: bool
    ) -> None:
        """`factories(k)` gives the factory of the group's k-th env."""
        super().__init__(ids, rules, status, remote)
        self._factories = factories
        self.seeds_streams = remote  # whether a seeded reset seeds the process's global streams too
        self.make: Callable[[int, Any], Any] = lambda env_id, factory: factory()
        self._held = self._rows  # those whose envs are this process's
        self.envs: list[Any] = [None] * len(ids)
        self.reset_options: list[Packed | None] = [None] * len(ids)
        self._specs: dict[int, RebuildSpec] = {}
        self._swapped: dict[int, Packed] = {}  # the sources of the envs that are not the runner's own
        self._attributes: dict[int, dict[str, Any]] = {}  # as in a `RebuildSpec`: what a new env in the row is given
        self._never_reset: set[int] = set()  # of the rebuilt envs
        self._taps: dict[int, rewards.Tap] = {}  # of the envs whose rewards are normalised
        # A weak reference, so that the block's views go with the group.
        self.recorder = Recorder(weakref.proxy(self), rules.most_steps, self._pack_value, remote, rules.keep_going)
        self.journal, self._resumable = self.recorder.journal, self.recorder.resumable

    @property
    def normalised(self) -> list[int]:
        return sorted(self._taps)

    def build(self) -> Result:
        first: list[Any] = []

        def describe(k: int) -> Any:
            reward_space = rewards.space_of(env := self._construct(k))
            spaces = (env.observation_space, env.action_space)
            for space in spaces:
                Layout(space)  # refuses what is nested too deeply to pickle
            if (shaped := (*spaces, reward_space.shape, k in self._taps)) in first:
                return None
            if not k:
                first.append(shaped)
            return Description(*spaces, reward_space, dict(env.metadata), env.render_mode, k in self._taps)

        return self._each(self._rows, describe, "its spaces or metadata")

    def apply(self, ids: Ids, call: Call) -> Result:
        def run(k: int) -> Any:
            if k in self._never_reset:  # the caller had reset it, and may rely on that to render, say
                self._enter(k, Phase.RESET).reset(seed=self._specs[k].seed, options=opened(self.reset_options[k]))
                self._never_reset.remove(k)
            return self._call(k, self._enter(k, call.phase), call)

        doing = call.name if call.phase is Phase.CALL else ""
        return self._each(self._rows_of(ids), run, f"the value of {call.name!r}", doing)

    def set_reset_options(self, options: Mapping[int, Packed | None]) -> Result:
        for i, own in options.items():
            self.reset_options[i - self.ids.start] = own
        return self._each(self._rows_of(options), lambda k: None, "its options")

    def capture(self, reason: str | None) -> Result:
        return self._each(self._held, lambda k: self.recorder.save(k, reason), "its state", "state_dict")

    def restore(self, envs: Mapping[int, Resumption]) -> Result:
        self._attributes.clear()  # the state has its own
        return self._each(self._held, lambda k: self.recorder.load(k, envs[self.ids[k]]), "its info", "load_state_dict")

    def close(self) -> list[Failure]:
        failures = [failure for k in self._held if (failure := self.discard(k))]
        self._status[0] = 0
        return failures

    def keep(self, k: int, status: Any) -> None:
        """In a fork, with a status of its own. The other envs are stale copies, and are never called again."""
        self._held, self._status = range(k, k + 1), status

    def new_journal_entries(self) -> Any:
        if entries := self.journal.outbox:
            self.journal.outbox = []
        return entries

    def interrupted(self) -> None:
        self.recorder.interrupted()

    def annotate(self, actor_states: Sequence[Any]) -> None:
        self.recorder.annotate(actor_states)

    def played_back(self, env_id: int) -> bool:
        return not self.journal[env_id].unresumable_reason

    # One env

    def use(self, k: int, phase: str) -> Any:
        """The env, for one call. That has `env_timeout` to itself."""
        self._status[1] += 1
        return self._enter(k, Phase[phase.upper()])

    def discard(self, k: int) -> Failure | None:
        if self.envs[k] is None:
            return None
        env, self.envs[k] = self._enter(k, Phase.CLOSE), None
        try:
            env.close()
        except Exception as error:
            return self._failure(k, error)
        return None

    def _enter(self, k: int, phase: Phase) -> Any:
        env = self.envs[k] if self.envs[k] is not None else self._construct(k)
        self._status[0] = phase.mark(self.ids[k])
        return env

    def _construct(self, k: int) -> Any:
        self._status[0] = Phase.CONSTRUCT.mark(self.ids[k])
        factory = self._factories(k)
        env = self.make(self.ids[k], Recipe.like(factory, unpack(self._swapped[k])) if k in self._swapped else factory)
        if not isinstance(env, gym.Env) or isinstance(env, gym.vector.VectorEnv):  # EnvPool's is both
            raise foreign.refusal(env)
        if k in self._swapped:
            require_fit(env, self._block.plan, self.ids[k], None if k in self._specs else k in self._taps)
        self.recorder.constructed(k, env)
        attributes = self._specs[k].attributes if k in self._specs else self._attributes.get(k, {})
        for name, (assign, value) in attributes.items():
            assign(env, opened(value), name)
            self.recorder.assigned(k, name, assign, value)
        self._taps.pop(k, None)
        if tap := rewards.Tap.of(env):
            self._taps[k] = tap
        self.envs[k] = env
        return env

    def _swap(self, k: int, source: Packed | None) -> None:
        """Have this env in the row, or with None the runner's own. The old one is closed first, to save memory."""
        if source == self._swapped.get(k):
            return
        if source is not None and Recipe.makes(self._factories(k), unpack(source)):
            return self._swap(k, None)
        if failure := self.discard(k):
            raise failure.exception()
        self.journal.forget([self.ids[k]], "was swapped for a job's env")
        self._swapped.pop(k, None)
        if source is not None:
            self._swapped[k] = source
            try:
                self._construct(k)
            except BaseException:
                del self._swapped[k]
                raise

    def _call(self, k: int, env: Any, call: Call) -> Any:
        function, args = opened(call.function)
        own = [opened(call.own[self.ids[k]])] if self.ids[k] in call.own else []
        if call.arguments is not None:
            if not callable(attribute := env.get_wrapper_attr(call.name)):
                return attribute
            args, kwargs = opened(call.arguments)
            with self.recorder.calling(k, call.name, call.arguments):
                return attribute(*args, **kwargs)
        result = function(env, *own, *args)
        if call.assign is not None:
            self._attributes.setdefault(k, {}).pop(call.name, None)  # they keep the order in which they were last set
            self._attributes[k][call.name] = call.assign, call.own[self.ids[k]]
            self.recorder.assigned(k, call.name, call.assign, call.own[self.ids[k]])
        return result
