"""Policy -> envs -> buffer, storing only real transitions.

Driver      when to start afresh, and asking the policy
schedules   which envs step when, and what is in flight
transitions results into rows, with the episodes under way (stats.Tally) and the buffer's segments (recorder)
envs        other libraries' vector envs as ours
memory      the policy's state, and each env's last action and reward
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv.collection import schedules
from vecenv.collection.autoreset import patched
from vecenv.collection.envs import adapted
from vecenv.collection.memory import Memory, saved_state
from vecenv.collection.policies import Context, Decision, checked
from vecenv.collection.probing import Traits
from vecenv.collection.random_actions import RandomActions
from vecenv.collection.recorder import Recorder
from vecenv.collection.stats import Goal, Totals
from vecenv.collection.transitions import Decided, Ready, Transitions
from vecenv.data import infos
from vecenv.errors import RateLimited


class Driver:
    """The one loop, under `Collector` and inside each actor. Its arguments have been checked."""

    def __init__(
        self,
        envs: Any,
        traits: Traits,
        policy: Callable[..., Any] | None,
        *,
        seed: int | None = None,
        wait_num: int | None = None,
        groups: int = 1,
        pass_context: bool = False,
        initial_state: Any = None,
    ) -> None:
        self.policy, self.initial_state = policy, initial_state
        self._envs = adapted(envs, traits)
        self._memory: Memory | None = None  # for the policy's context, if it takes one
        if pass_context or initial_state is not None:
            self._memory = Memory(envs.num_envs, self._envs.actions, traits.reward_shape, initial_state)
        self._transitions = Transitions(self._envs, self._memory)
        self._tally, parts = self._transitions.tally, (self._envs, self._transitions)
        self._schedule: schedules.Schedule
        if wait_num is not None:
            self._schedule = schedules.FirstReady(*parts, wait_num)
        elif groups > 1:
            self._schedule = schedules.Groups(*parts, groups)
        else:
            self._schedule = schedules.Lockstep(*parts)
        self._seed = seed  # until the first reset
        self._last_seed: int | None = None
        self._unplayed: tuple[int, Any] | None = None  # the seed and options of a reset that no step has followed
        self._seed_actions(seed)
        self._filler: Any = None
        # False from the start of every change until its end, so that wherever an error lands, a reset follows.
        self._whole = False
        self._fresh = False  # no step has been taken since the reset
        self._unasked = False  # the episodes under way have had random actions, so the policy has no state for them

    @property
    def envs(self) -> Any:
        return self._envs.envs

    @property
    def policy(self) -> Callable[..., Any] | None:
        return self._policy

    @policy.setter
    def policy(self, policy: Callable[..., Any] | None) -> None:
        if policy is not None and not callable(policy):
            raise TypeError(f"policy must be a function from observations to actions, or None, got {policy!r}")
        self._policy = policy

    @property
    def buffer(self) -> Any:
        return self._transitions.recorder.buffer

    @buffer.setter
    def buffer(self, buffer: Any) -> None:
        self._transitions.use(buffer)

    @property
    def recorder(self) -> Recorder:
        return self._transitions.recorder

    @property
    def owed(self) -> np.ndarray:
        """Under a goal of episodes, those that each env has still to finish."""
        return self._tally.owed

    def goes_on(self) -> bool:
        return self._whole and not self._envs.watch.moved()

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._resume()
        self._reset(seed, options)
        self._whole = self._fresh = True

    def run(self, goal: Goal, totals: Totals) -> None:
        if goal.episodes is not None:
            self._whole = self._resume()  # steps that a limiter held back are of older episodes
        self.aim(goal, totals)
        self.advance()

    def aim(self, goal: Goal, totals: Totals, midway: bool = False) -> None:
        """Set what `advance` works towards, and where it counts. `midway`: the episodes under way are this goal's."""
        self._episodic = goal.episodes is not None
        self._whole &= self._fresh or midway or not self._episodic
        self._tally.aim(goal, totals)

    def advance(self) -> None:
        """Collect until the goal is reached or halted. After a halt, another call goes on."""
        recorder = self._transitions.recorder
        stateless = self._unasked and self._policy is not None
        if not self._resume() or stateless:
            if self._tally.reached():
                recorder.finish()
                return
            self._reset(None, None)
        self._claim_seed_again()
        self._fresh, self._unplayed = False, None
        try:
            self._schedule.run(self._decide)
        except schedules.Refused as refused:
            recorder.keep()
            self._whole = not self._episodic
            raise refused.__cause__ from refused.__cause__.__cause__  # type: ignore[misc,union-attr]
        except BaseException:
            recorder.drop()
            raise
        # Envs past their share are in episodes whose start was not stored.
        self._whole = not self._episodic or bool(self._tally.owed.any())
        recorder.finish()

    def _resume(self) -> bool:
        """Begin a change by storing the steps that a limiter held back. Says whether the episodes can go on."""
        whole, self._whole, recorder = self.goes_on(), False, self._transitions.recorder
        try:
            recorder.resume()
        except RateLimited:
            self._whole = whole
            raise
        except BaseException:
            recorder.drop()
            raise
        return whole

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        seed = self._seed if seed is None else seed
        if seed is not None:
            seed = self._claim(seed)
        obs, info = self._envs.reset(seed, options)
        if seed is not None:
            self._last_seed = seed
            self._seed_actions(seed)
        self._unplayed = None if seed is None else (seed, options)
        self._schedule.restart(self._transitions.after_reset(obs, info))
        self._seed, self._unasked = None, False

    def _claim(self, seed: int) -> int:
        """`seed`, or the next whose episodes a loaded buffer has not had."""
        if (seeds := getattr(self.buffer, "seeds", None)) is not None:
            seed = seeds.unseen(seed, self._envs.num_envs)
            seeds.note(seed, self._envs.num_envs)
        return seed

    def _claim_seed_again(self) -> None:
        """The buffer may have been given or loaded after the reset."""
        if self._unplayed is not None:
            seed, options = self._unplayed
            if (unseen := self._claim(seed)) != seed:
                self._reset(unseen, options)

    def _seed_actions(self, seed: int | None) -> None:
        envs = self._envs
        self._random = RandomActions(envs.actions, envs.num_envs, seed, envs.traits.first_env, envs.traits.draw)

    # Saving and loading, between two runs

    def progress(self) -> list[dict[str, Any]]:
        """Each env's, so that it does not matter how envs are shared among drivers. The observations are left out."""
        whole = self.goes_on()
        common = {"whole": whole, "fresh": self._fresh, "seed": self._seed, "ended": False, "info": None}
        saved = [common | self._tally.saved(i) | {"random": self._random.saved(i)} for i in range(self._envs.num_envs)]
        if self._memory is not None:
            for one, memory in zip(saved, self._memory.saved(with_state=not self._unasked), strict=True):
                one["memory"] = memory
        keys = "all" if self._memory is not None else self.buffer.info_keys if self.recorder.stores_info else ()
        if self._policy is None and keys != "all":
            keys = {*keys, *self._random.info_keys}
        for ready in self._schedule.waiting() if whole else ():
            for row, i in enumerate(ready.ids.tolist()):
                saved[i]["ended"] = ready.ended is not None and bool(ready.ended[row])
                if keys:
                    info = infos.row(ready.info, row)
                    saved[i]["info"] = {key: info[key] for key in info if keys == "all" or key in keys}
        return saved

    def turn(self, with_obs: bool) -> dict[str, Any]:
        """What a `Collector` needs beside the progress. Only lockstep can give its observations."""
        ready = self._schedule.waiting()[0] if self.goes_on() else None
        return {
            "first": 0 if ready is None else int(ready.ids[0]),
            "obs": ready.obs if ready is not None and with_obs else None,
            "filler": self._filler,
            "last_seed": self._last_seed,
        }

    def forget(self) -> None:
        """A load begins. Should it fail, a reset follows."""
        self._whole, self._unplayed = False, None

    def reset_unseen(self, last_seed: int | None) -> None:
        """Reset the envs with a seed that follows from the last, and leave the random actions as they are."""
        self._last_seed = int(np.random.SeedSequence(last_seed, spawn_key=(0,)).generate_state(1)[0] >> 2)
        self._envs.reset(self._last_seed, None)

    def reset_lost(self, obs: Any, lost: np.ndarray) -> tuple[Any, list[dict[str, Any]]]:
        """Reset the envs of this mask through the wrappers. Returns `obs` with their rows replaced, and infos."""
        self._envs.watch.claim()
        ids = np.flatnonzero(lost)
        fresh, info = self._envs.reset_some(ids)
        own = {i: infos.row(info, row) for row, i in enumerate(ids.tolist())}
        return patched(self._envs.observations, obs, ids, fresh), [own.get(i, {}) for i in range(len(lost))]

    def go_on(
        self,
        obs: Any,
        progress: Sequence[dict[str, Any]],
        exact: np.ndarray,
        last_infos: Sequence[dict[str, Any]],
        turn: dict[str, Any] | None = None,
    ) -> None:
        """The envs that are `exact` are where `progress` left them. The others have just been reset."""
        everyone, self._seed = self._tally.everyone, progress[0]["seed"]
        for i, one in enumerate(progress):
            self._random.load(i, one["random"])
        self._tally.load(progress)
        self._tally.abandon(everyone[~exact])
        self._filler = turn and turn["filler"]
        if not all(one["whole"] for one in progress):
            return
        if self._memory is not None:
            self._memory.load([one.get("memory") for one in progress])
        midway = [one for one, same in zip(progress, exact, strict=True) if same and one["length"]]
        self._unasked = self.initial_state is not None and not all(map(saved_state, midway))
        self._envs.watch.claim()
        rows = zip(progress, exact, last_infos, strict=True)
        own = [one["info"] if same and one["info"] is not None else last for one, same, last in rows]
        info, ended = infos.from_rows(enumerate(own), len(own)), exact & [one["ended"] for one in progress]
        self.recorder.reopen(obs, info)
        self._schedule.restart(Ready(everyone, obs, info, ended if ended.any() else None))
        self._schedule.begin_with(turn["first"] if turn else 0)
        self._whole, self._fresh = True, all(one["fresh"] for one in progress)

    # Deciding

    def _decide(self, ready: Ready, resets: bool) -> tuple[list[Decided], Any]:
        live = None
        if (ended := ready.ended) is not None:
            if resets:
                ready = self._transitions.reset_ended(ready, self._memory is not None or self._reads_masks(ready))
            elif not len(live := (~ended).nonzero()[0]):
                return [], self._envs.actions.take(self._filler, np.zeros(len(ready.ids), np.intp))
        if self._transitions.recorder.unstarted:
            self._transitions.start_segments(ready, live)
        decision = self._ask(ready, live)
        if self._filler is None:
            # A filler step ignores its action, but a wrapper may look at it. A real one has the policy's dtype.
            self._filler = self._envs.actions.take(decision.action, np.zeros(1, np.intp))
        if live is None:
            return [(None, decision)], decision.action
        source = np.zeros(len(ready.ids), np.intp)
        source[live] = np.arange(len(live))
        return [(live, decision)], self._envs.actions.take(decision.action, source)

    def _reads_masks(self, ready: Ready) -> bool:
        return self._policy is None and not self._random.info_keys.isdisjoint(ready.info)

    def _ask(self, ready: Ready, live: np.ndarray | None) -> Decision:
        envs, (ids, obs, info, _) = self._envs, ready
        if live is not None:
            ids = ids[live]
        policy, memory = self._policy, self._memory
        if policy is None:
            decision = Decision(self._random(ids, obs, info, live))
            self._unasked = self.initial_state is not None
        else:
            obs = envs.shown_obs(obs if live is None else envs.observations.take(obs, live))
            if memory is None:
                answer = policy(obs)
            else:
                answer = policy(obs, self._context(memory, ids, info if live is None else infos.take(info, live)))
            decision = checked(answer, envs.actions, ids, envs.traits.first_env)
            state = answer.state if isinstance(answer, Decision) else None
            if memory is not None and memory.stateful:
                memory.keep_state(ids, state)
            elif state is not None:
                raise ValueError("the policy returned a state, which is kept only if you pass initial_state")
        if memory is not None:
            memory.keep_actions(ids, decision.action)
        return decision

    def _context(self, memory: Memory, ids: np.ndarray, info: dict[str, Any]) -> Context:
        envs, first = self._envs, self._tally.first(ids)
        state, reward, action = memory.recall(ids, first)
        info, reward, action = envs.shown((info, reward, action))
        return Context(ids + envs.traits.first_env, first, info, state, reward, action)
