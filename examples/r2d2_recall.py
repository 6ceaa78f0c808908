"""R2D2: recurrent Q-learning from replayed sequences, with actors that collect in the background.

A cue is shown once, and must be named some steps later. With --no-memory the answers stay at chance.

pip install ".[torch]"
python examples/r2d2_recall.py --seed 0
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import vecenv

HIDDEN, GAMMA, N_STEP = 32, 0.97, 3
STRIDE, BURN_IN, LENGTH = 4, 4, 12  # the burn-in is whole strides, so it starts at a stored state

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--updates", type=int, default=600)
parser.add_argument("--no-memory", action="store_true", help="wipe the recurrent state at every step")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)  # more only slow a network this small


class Recall(gym.Env):
    """Observations are the cue, in the first step only, and whether this action is the answer."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(2), self.np_random.integers(6, LENGTH + 1)
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.left -= 1
        return np.float32([0, self.left == 1]), float(self.left == 0 and action == self.cue), self.left == 0, False, {}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(2, HIDDEN), nn.Linear(HIDDEN, 2)

    def step(self, obs, hidden):
        return self.cell(obs, hidden * (not args.no_memory))

    def forward(self, obs, context):
        """An actor's policy."""
        before, time = context.state["hidden"], context.state["time"]
        hidden = self.step(torch.from_numpy(obs), before)
        q = self.head(hidden).numpy()
        action = np.where(np.random.random(len(obs)) < 0.05, np.random.randint(2, size=len(obs)), q.argmax(1))
        # What follows this step is not known yet, so its first priority is the error of the step that led to it.
        error = abs(context.reward + GAMMA * q.max(1) - context.state["q"])
        state = {"hidden": hidden, "time": time + 1, "q": q[np.arange(len(obs)), action]}
        extras = {"hidden": before, "_hidden": time % STRIDE == 0}  # the other rows take no memory for it
        return vecenv.Decision(action, extras, state, priority=error + 0.01)

    def unroll(self, batch):
        """For the LENGTH steps after the burn-in: the Q-values of `obs`, and of `next_obs`, up to N_STEP later."""
        hidden, states = batch.extras["hidden"][:, 0], []
        for t in range(batch.obs.shape[1]):
            hidden = hidden.detach() if t == BURN_IN else hidden
            hidden = self.step(batch.obs[:, t], hidden * ~batch.first[:, t, None])
            states.append(hidden)
        states, learned = torch.stack(states[BURN_IN:], 1), batch[:, BURN_IN : BURN_IN + LENGTH]
        last = torch.arange(LENGTH) + (learned.steps - 1).clamp(min=0)  # the time before each `next_obs`
        after = self.step(learned.next_obs.flatten(0, 1), states.take_along_dim(last[..., None], 1).flatten(0, 1))
        return self.head(states[:, :LENGTH]), self.head(after).unflatten(0, (-1, LENGTH))


def update():
    batch = buffer.sample_sequences(32, LENGTH + N_STEP - 1, burn_in=BURN_IN, n_step=N_STEP, gamma=GAMMA).to_torch()
    learned, (q, next_q) = batch[:, BURN_IN : BURN_IN + LENGTH], network.unroll(batch)
    with torch.no_grad():
        value = target.unroll(batch)[1].take_along_dim(next_q.argmax(2, keepdim=True), 2)[..., 0]
    taken = q.take_along_dim(learned.action[..., None], 2)[..., 0]
    error = (learned.reward + learned.discount * value - taken).abs() * learned.mask
    optimizer.zero_grad()
    (batch.weight[:, None] * error.square()).mean().backward()
    optimizer.step()
    buffer.update_priorities(batch.id, 0.9 * error.amax(1) + 0.1 * error.sum(1) / learned.mask.sum(1))


network = Network()
target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), lr=5e-3)
limiter = vecenv.RateLimiter(samples_per_insert=8, min_size=1_000)
options = {"stride": STRIDE, "sampler": vecenv.Prioritized(), "limiter": limiter, "seed": args.seed}
buffer = vecenv.ReplayBuffer(50_000, Recall.observation_space, Recall.action_space, **options)
initial_state = {"hidden": torch.zeros(HIDDEN), "time": np.int64(0), "q": np.float32(0)}

with vecenv.Actors(Recall, 16, lambda actor: Network(), buffer, initial_state=initial_state, seed=args.seed) as actors:
    actors.set_weights(network.state_dict())
    with actors.running():
        for count in tqdm(range(1, args.updates + 1), unit="update"):
            update()
            if count % 20 == 0:
                target.load_state_dict(network.state_dict())
                actors.set_weights(network.state_dict())
    answers = actors.poll().episode_returns[-500:]

print(f"{np.mean(answers):.0%} of the last {len(answers)} answers were right, after {buffer.stats().added} steps")
