"""The oracle: a list of whole transitions, searched by brute force."""

from dataclasses import dataclass, field

import numpy as np
from gymnasium import spaces

DEPTH = 3
STACK = spaces.Box(0, 2**16 - 1, (DEPTH, 8, 8), np.uint16)
OBSERVATIONS = spaces.Dict(
    cameras=spaces.Dict(left=STACK, right=STACK, last=spaces.Box(0, 2**16 - 1, (5, 8, 2 * DEPTH), np.uint16)),
    state=spaces.Box(-np.inf, np.inf, (2,)),
    mission=spaces.Text(20),
    achieved_goal=spaces.Box(-np.inf, np.inf, (1,), np.float64),
    desired_goal=spaces.Box(-np.inf, np.inf, (1,)),
)
ARRAYS = ("state", "achieved_goal", "desired_goal")
ACTIONS = spaces.Tuple((spaces.Discrete(10**6), spaces.Text(20)))


@dataclass(frozen=True)
class Seen:
    """An observation, told by the serial numbers of its frames. Frame 0 is all zeros."""

    frames: tuple[int, ...]
    goal: int = -1

    def value(self):
        stack = np.array(self.frames, np.uint16)[:, None, None] * np.ones((8, 8), np.uint16)
        serial = self.frames[-1]
        state = np.float32([serial, np.nan])  # NaN must not look like a break in the stream
        last = np.concatenate([np.arange(80, dtype=np.uint16).reshape(5, 8, 2) * frame for frame in self.frames], -1)
        return {
            "cameras": {"left": stack, "right": stack * 2, "last": last},
            "state": state,
            "mission": f"go{serial}",
            "achieved_goal": np.float64([serial]),
            "desired_goal": np.float32([self.goal]),
        }


def batch_of(seen):
    values = [each.value() for each in seen]
    return {
        "cameras": {side: np.stack([each["cameras"][side] for each in values]) for side in ("left", "right", "last")},
        **{key: np.stack([each[key] for each in values]) for key in ARRAYS},
        "mission": tuple(each["mission"] for each in values),
    }


def columns_of(dicts):
    """Per-env dicts in Gymnasium's vector form, with rubbish under the false masks."""
    columns = {}
    for key in dict.fromkeys(key for each in dicts for key in each):
        example = next(each[key] for each in dicts if key in each)
        if isinstance(example, dict):
            columns[key] = columns_of([each.get(key, {}) for each in dicts])
        else:
            columns[key] = np.array([each.get(key, example) for each in dicts], object if key == "note" else None)
        columns[f"_{key}"] = np.array([key in each for each in dicts])
    return columns


def dict_at(columns, at):
    """The reverse, for one row. It also checks that whatever is masked out reads as zero."""
    row = {}
    for key in (key for key in columns if not key.startswith("_")):
        value = dict_at(columns[key], at) if isinstance(columns[key], dict) else columns[key][at]
        if columns[f"_{key}"][at]:
            row[key] = value
        else:
            assert not value
    return row


@dataclass
class Row:
    id: int
    env: int
    obs: Seen
    next_obs: Seen
    terminated: bool
    truncated: bool
    info: dict
    next_info: dict
    extras: dict
    chain: object = None  # rows of one stream share this until a cut
    segment: object = None  # and this until a cut or an episode's end
    first: bool = False
    headless: bool = False  # known to start in mid-episode
    version: int = 0
    priority: float = 1.0
    uses: int = 0
    new_reward: float | None = None  # in hindsight

    @property
    def reward(self):
        return self.id % 7 - 2.5 if self.new_reward is None else self.new_reward

    @property
    def done(self):
        return self.terminated or self.truncated


@dataclass
class Stream:
    obs: Seen | None = None  # None between episodes
    info: dict = field(default_factory=dict)
    chain: object = field(default_factory=object)
    segment: object = None
    headless: bool = False


@dataclass
class Model:
    capacity: int
    max_uses: int | None
    max_staleness: int | None
    rows: list[Row] = field(default_factory=list)
    oldest: int = 0
    version: int = 0
    largest: float = 1.0
    sampled: int = 0
    stale_updates: int = 0

    @property
    def stored(self):
        return self.rows[self.oldest :]

    def put(self, stream, row):
        row.first, row.headless, stream.headless = stream.segment is None, stream.headless, False
        stream.segment = stream.segment or object()
        row.chain, row.segment, row.version, row.priority = stream.chain, stream.segment, self.version, self.largest
        stream.obs, stream.info = row.next_obs, row.next_info
        if row.done:
            stream.obs = stream.segment = None
        self.rows.append(row)
        self.oldest = max(self.oldest, len(self.rows) - self.capacity)

    def draws_left(self, row):
        if self.max_staleness is not None and self.version - row.version > self.max_staleness:
            return 0
        return np.inf if self.max_uses is None else self.max_uses - row.uses

    def around(self, row, cross=False):
        """The stored rows that a window from `row` can reach: those before it, and those from it on."""
        kin = [each for each in self.stored if (each.chain is row.chain if cross else each.segment is row.segment)]
        return [each for each in kin if each.id < row.id], [each for each in kin if each.id >= row.id]

    def timesteps(self, row):
        """From the `obs` of `row` on: each entry's row, whether it is that row's final observation, and its reward."""
        before, after = self.around(row, cross=True)
        if not row.first and not before:
            return []  # the reward that led here has left
        entries = []
        for earlier, each in zip([*before[-1:], None][:1] + after, after, strict=False):
            entries.append((each, False, 0 if each.first else earlier.reward))
            entries += [(each, True, each.reward)] * each.done
        return entries

    def episodes(self):
        segments = [self.around(row)[1] for row in self.stored if row.first and not row.headless]
        return [rows for rows in segments if rows[-1].done]
