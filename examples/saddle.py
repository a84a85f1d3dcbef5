"""
A saddle that the paper's CRPN leaves, and REINFORCE hardly does.

The agent picks left or right twice. It cannot see its first pick when it makes the second, and is paid 1 if they match.
The uniform policy earns 0.5 and has a zero gradient: changing either pick alone gains nothing. Only the Hessian
shows that changing both does. Both algorithms start there, with the paper's unbiased estimators and the same batches.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from sb3_crpn import CRPN, REINFORCE


class Matching(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (2,))
    action_space = gym.spaces.Discrete(2)
    turns = np.eye(2, dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.picks = []
        return self.turns[0], {}

    def step(self, action):
        self.picks.append(action)
        over = len(self.picks) == 2
        return self.turns[1], float(over and self.picks[0] == self.picks[1]), over, False, {}


def path(algorithm, settings, seed, updates, episodes):
    """The probability of picking right at each turn, after each update."""
    unbiased = dict(n_episodes=episodes, normalize_advantage=False, gamma=1.0)
    model = algorithm("LinearPolicy", make_vec_env(Matching, 20), seed=seed, **algorithm.PAPER_KWARGS | unbiased | settings)
    points = [[0.5, 0.5]]
    for _ in range(updates):
        model.learn(1, reset_num_timesteps=False)
        points.append(model.policy.action_net.weight.softmax(0)[1].tolist())
    return np.array(points)


def expected_return(p, q):
    return p * q + (1 - p) * (1 - q)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--seeds", type=int, default=5)
parser.add_argument("--updates", type=int, default=12)
parser.add_argument("--episodes", type=int, default=1000)
parser.add_argument("--output", type=Path, default=Path("logs/saddle.png"))
args = parser.parse_args()

figure, (plane, curves) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
grid = np.meshgrid(*[np.linspace(0, 1, 100)] * 2)
plane.clabel(plane.contour(*grid, expected_return(*grid), levels=[0.1, 0.3, 0.5, 0.7, 0.9], colors="0.7"))
# alpha = 1 and the paper's matching step size, alpha^(-2/3) = 1
for algorithm, settings, color in [(CRPN, dict(alpha=1.0, solver="dense"), "C0"), (REINFORCE, dict(learning_rate=1.0), "C1")]:
    paths = np.array([path(algorithm, settings, seed, args.updates, args.episodes) for seed in range(args.seeds)])
    returns = expected_return(paths[..., 0], paths[..., 1])
    plane.plot(paths[..., 0].T, paths[..., 1].T, ".-", color=color, alpha=0.7)
    curves.plot(returns.T, color=color, alpha=0.7)[0].set_label(algorithm.__name__)
    print(f"{algorithm.__name__}: expected return {returns[:, -1].min():.2f} to {returns[:, -1].max():.2f}")
plane.set(xlabel="P(right), first pick", ylabel="P(right), second pick", title="Paths over the expected return")
curves.set(xlabel="Update", ylabel="Expected return")
curves.legend()
args.output.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output, dpi=110)
