"""How much the rewards say about where to go. An offset, a cost of effort, noise and a rare payment say nothing."""

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_crpn.policies.shapes import as_masks, n_amounts
from sb3_crpn.replay.ring import Rows

BY_CHANCE = 0.15  # a correlation that noise and rare payments stay under
USUAL_SHARE = 0.9  # of the rewards, those to which the cost of effort is fitted


def evidence_per_step(rows: Rows, points: th.Tensor, action_space: spaces.Space) -> float:
    """
    The odds that a state's reward is told by its nearest neighbour's, beyond what the action alone tells.
    Ranks are compared, so a reward counts by how often it comes, and not by its size.

    :param points: The rows' states, (n, width)
    """
    _, places, counts = np.unique(_beyond_effort(rows, action_space), return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[places] / len(places) - 0.5
    nearest = th.cdist(points, points).fill_diagonal_(th.inf).argmin(1).cpu().numpy()
    correlation = min(12 * float(np.mean(ranks * ranks[nearest])), 1.0)
    return max(correlation - BY_CHANCE, 0.0) / (1.05 - correlation)


def _beyond_effort(rows: Rows, action_space: spaces.Space) -> np.ndarray:
    """What is left of the rewards after the usual costs of actions. Rounding counts as 0."""
    rewards = rows.rewards.astype(float) - np.median(rows.rewards)
    amounts = rows.actions[:, : n_amounts(action_space)].astype(float)
    sizes = (amounts - amounts.mean(0)) ** 2, np.abs(amounts), np.linalg.norm(amounts, axis=1)
    terms = np.column_stack([amounts, *sizes, as_masks(action_space, rows.actions)])
    terms = np.column_stack([np.ones(len(terms)), (terms - terms.mean(0)) / (terms.std(0) + 1e-30)])
    usual = np.abs(rewards) <= np.quantile(np.abs(rewards), USUAL_SHARE)
    left = rewards - terms @ np.linalg.lstsq(terms[usual], rewards[usual], rcond=1e-6)[0]
    return left * (np.abs(left) > 1e-3 * np.abs(rewards[usual]).mean() + 1e-6 * np.abs(rows.rewards))
