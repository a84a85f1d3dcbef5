"""The agents under comparison, and one recorded training run."""

import time
import warnings
from typing import Any

import numpy as np
import torch as th
import yaml
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from benchmarks.jobs import RESULTS, Record
from sb3_crpn import ACRPN, CRPN

N_BINS = 100
PEER_BATCH = 2048  # SB3's default for PPO and the Zoo's for TRPO, kept whatever the number of environments
ZOO_TRPO = dict(batch_size=128, cg_max_steps=25, cg_damping=0.1, n_critic_updates=20, learning_rate=1e-3)


OURS: dict[str, tuple[type[CRPN], dict[str, Any]]] = {
    "CRPN": (CRPN, {}),
    "ACRPN": (ACRPN, {}),
    "ACRPN, no Hessian": (ACRPN, dict(hessian=None)),
    "ACRPN, unshrunk Hessian": (ACRPN, dict(shrink_hessian=False)),
    "ACRPN, Euclidean norm": (ACRPN, dict(norm="euclidean")),
}


def make_agent(agent: str, task: str, env: VecEnv, seed: int) -> BaseAlgorithm:
    common: dict[str, Any] = dict(seed=seed, device="cpu")
    if agent in OURS:
        algorithm, settings = OURS[agent]
        return algorithm("MlpPolicy", env, **settings, **common)
    if agent == "ACRPN, Zoo settings":
        settings = yaml.safe_load((RESULTS.parents[1] / "zoo_hyperparams/acrpn.yml").read_text())[task]
        return ACRPN(
            env=env, **{key: value for key, value in settings.items() if key not in ("n_envs", "n_timesteps")}, **common
        )
    n_steps = PEER_BATCH // env.num_envs
    if agent in ("PPO", "PPO, no wrapper"):
        return PPO("MlpPolicy", VecNormalize(env) if agent == "PPO" else env, n_steps=n_steps, **common)
    settings = ZOO_TRPO | dict(target_kl=0.04 if task.startswith("HalfCheetah") else 0.01)
    if agent == "TRPO, matched":
        ours = CRPN("MlpPolicy", env, device="cpu")
        noise = dict(log_std_init=ours.policy.log_std.mean().item())
        settings |= dict(gamma=ours.gamma, gae_lambda=ours.gae_lambda, policy_kwargs=noise)
    return TRPO("MlpPolicy", VecNormalize(env), n_steps=n_steps, **settings, **common)


class Recorder(BaseCallback):
    """For each hundredth of the run: the episodes that ended in it, their total return, and the CPU time at its end."""

    def __init__(self, steps: int):
        super().__init__()
        self.width = steps / N_BINS
        self.episodes, self.returns, self.cpu = np.zeros((3, N_BINS))
        self.start = time.process_time()

    def _on_step(self) -> bool:
        index = int((self.num_timesteps - 1) / self.width)
        if index == N_BINS:
            return False
        self.cpu[index] = time.process_time() - self.start
        for env in self.locals["dones"].nonzero()[0]:
            self.episodes[index] += 1
            self.returns[index] += self.locals["infos"][env]["episode"]["r"]
        return True


def record(model: BaseAlgorithm, steps: int) -> Record:
    recorder = Recorder(steps)
    model.learn(steps, callback=recorder)
    return dict(
        episodes=recorder.episodes.astype(int).tolist(),
        returns=recorder.returns.round(1).tolist(),
        cpu=recorder.cpu.round(2).tolist(),
    )


def train(agent: str, task: str, seed: int, steps: int, n_envs: int) -> Record:
    th.set_num_threads(1)
    warnings.filterwarnings("ignore", message=".*out of date")
    return record(make_agent(agent, task, make_vec_env(task, n_envs, seed=seed), seed), steps)
