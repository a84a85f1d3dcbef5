"""How far the return dips while CRPN trains on a policy that was cloned, or trained by PPO."""

import argparse
import warnings

import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.cloning import fit
from benchmarks.compare import SEEDS
from benchmarks.jobs import RESULTS, Record, learner, run_missing
from benchmarks.report import table
from benchmarks.training import evaluate, make_agent
from sb3_crpn import CRPN

TASK = "Hopper-v4"
TEACHER_STEPS, PPO_STEPS = 50_000, 200_000
TURN, TURNS = 6144, 8


def cloned(seed: int) -> CRPN:
    """A new model, fitted by maximum likelihood to a teacher's actions at the states of its replay."""
    teacher, model = CRPN("MlpPolicy", TASK, seed=seed).learn(TEACHER_STEPS), CRPN("MlpPolicy", TASK, seed=seed + 1)
    states = teacher.replay_buffer.sample(TEACHER_STEPS).observations.cpu().numpy()
    fit(model.policy, th.as_tensor(states), th.as_tensor(teacher.predict(states)[0]))
    return model


def from_ppo(seed: int) -> CRPN:
    teacher = make_agent("PPO", TASK, make_vec_env(TASK, 8, seed=seed), seed).learn(PPO_STEPS)
    model = CRPN("MlpPolicy", teacher.env, seed=seed)
    model.policy.load_state_dict(teacher.policy.state_dict(), strict=False)
    return model


SOURCES = {"Cloned": cloned, "PPO": from_ppo}


def fine_tune(source: str, seed: int, learner: str) -> Record:
    warnings.filterwarnings("ignore", message=".*out of date")
    model = SOURCES[source](seed)
    returns = [evaluate(model, TASK, seed)]
    return dict(returns=returns + [evaluate(model.learn(TURN, reset_num_timesteps=False), TASK, seed) for _ in range(TURNS)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    jobs = [dict(source=source, seed=SEEDS[0], learner=learner()) for source in SOURCES]
    rows = [["Policy", "At the start", "Lowest after that", f"After {TURN * TURNS:,} steps"]]
    for run in run_missing(fine_tune, jobs, RESULTS / "finetuning.jsonl", parser.parse_args().workers):
        returns = np.array(run["returns"])
        rows.append([run["source"], *(f"{each:.0f}" for each in (returns[0], returns[1:].min(), returns[-1]))])
    print(table(rows))


if __name__ == "__main__":
    main()
