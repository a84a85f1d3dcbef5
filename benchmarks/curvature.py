"""What the Hessian adds to one step: the critic's gain on other states than the step's, at equal KL divergence."""

import warnings
from dataclasses import replace

import numpy as np
import torch as th
from scipy.optimize import brentq

from benchmarks.compare import SEEDS
from benchmarks.report import table
from sb3_crpn import CRPN
from sb3_crpn.critics.action_value import ActionValueCritic, ActionValues
from sb3_crpn.estimators import pathwise
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.rollout import Rollout
from sb3_crpn.steps.divergence import KLMeter

TASKS = ["Hopper-v4", "HalfCheetah-v4", "Humanoid-v4"]
LIMITS = [0.1, 0.7, 5.0]
HESSIANS = ["causal", None]
STEPS = 16_384  # the KL limit is then at its full size


@th.no_grad()
def mean_value(critic: ActionValueCritic, actor: Actor, signal: ActionValues) -> float:
    means = actor.distribution(signal.steps.obs, signal.steps.actions).loc
    return float(critic.network.at(critic.network.prepare(signal.steps.obs))(critic.actions.encode(means)).mean())


def gain(model: CRPN, rollout: Rollout, seen: ActionValues, held_out: ActionValues, kl: float, hessian: str | None) -> float:
    parts, actor = model._parts, model._actor
    now, meter = replace(model._settings(), target_kl=kl, alpha=1e-3, hessian=hessian), KLMeter(actor, seen.steps)
    estimate = pathwise.estimate(actor, seen, rollout, now)
    coordinates = parts.norm.coordinates(actor, estimate, now)
    cubic, _ = parts.smoothing.model(estimate, coordinates, now)
    step = parts.rule.propose(
        cubic, coordinates, parts.rule.bounds(estimate.gradient, coordinates, seen, 0, now), meter, estimate.accuracy, now
    ).step
    before = mean_value(parts.critic, actor, held_out)
    with actor.moved(brentq(lambda scale: meter.after(scale * step) - kl, 0, 30, xtol=1e-3) * step):
        return mean_value(parts.critic, actor, held_out) - before


def gains(task: str, seed: int) -> np.ndarray:
    """By Hessian and limit, in units of the gain with no Hessian at the smallest limit. Longer steps can lose."""
    model = CRPN("MlpPolicy", task, averaging=0, seed=seed, device="cpu").learn(STEPS)
    model.collect_rollouts(model.env, model._init_callback(None), model.rollout_buffer, model.n_steps)
    rollout, actor, now = Rollout.from_buffer(model.rollout_buffer), model._actor, model._settings()
    seen, held_out = (
        model._parts.critic.assess(rollout, model.replay_buffer, actor, replace(now, learning_rate=rate))
        for rate in (now.learning_rate, 0)
    )
    found = np.array([[gain(model, rollout, seen, held_out, kl, hessian) for kl in LIMITS] for hessian in HESSIANS])
    return found / found[-1, 0]


def main() -> None:
    th.set_num_threads(1)
    warnings.filterwarnings("ignore", message=".*out of date")
    rows = [["", "Hessian", *(f"KL {kl:g}" for kl in LIMITS)]]
    for task in TASKS:
        found = np.stack([gains(task, seed) for seed in SEEDS[:3]], axis=-1)
        for hessian, columns in zip(HESSIANS, found, strict=True):
            cells = (f"{each.mean():.2f} ({each.min():.2f} to {each.max():.2f})" for each in columns)
            rows.append([task, "yes" if hessian else "no", *cells])
    print(table(rows))


if __name__ == "__main__":
    main()
