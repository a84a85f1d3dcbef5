"""The agents under comparison, and one recorded training run."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.resources import files
from typing import Any

import numpy as np
import torch as th
import yaml
from gymnasium import spaces
from sb3_contrib import TRPO, MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, sync_envs_normalization

from benchmarks import everyday, tasks
from benchmarks.jobs import Record
from sb3_crpn import ACRPN, CRPN
from sb3_crpn.policies.shapes import has_goals

N_BINS = 100
EVALUATION_EPISODES = 10
CHECKPOINT, LONG_RUN = 25_000, 200_000  # steps: a long run is also evaluated at each multiple of the first
WALKERS = ("Hopper", "Walker2d", "Humanoid-")
PEER_BATCH = 2048  # SB3's default for PPO and the Zoo's for TRPO, kept whatever the number of environments
ALARMS = dict(quits="end its episodes early", fallen="far under its earlier level")  # words of the learner's warnings
ZOO_TRPO = dict(batch_size=128, cg_max_steps=25, cg_damping=0.1, n_critic_updates=20, learning_rate=1e-3)


OURS: dict[str, tuple[type[CRPN], dict[str, Any]]] = {
    "CRPN": (CRPN, {}),
    "ACRPN": (ACRPN, {}),
    "CRPN, value critic": (CRPN, dict(critic="value")),
    "CRPN, no Hessian": (CRPN, dict(hessian=None)),
    "CRPN, memory": (CRPN, dict(memory=True)),
}


def zoo_entry(algorithm: str, task: str) -> dict[str, Any]:
    return yaml.safe_load((files("rl_zoo3") / "hyperparams" / f"{algorithm}.yml").read_text())[task]


def zoo_settings(algorithm: str, task: str) -> dict[str, Any]:
    """The constructor's arguments among the Zoo's tuned ones."""
    entry = {
        key: value for key, value in zoo_entry(algorithm, task).items() if key not in ("n_envs", "n_timesteps", "normalize")
    }
    entry["policy_kwargs"] = eval(entry.get("policy_kwargs", "{}"), dict(nn=th.nn))  # as the Zoo reads it
    return import_module("rl_zoo3.exp_manager").ExperimentManager._preprocess_schedules(entry)


def evaluate(model: BaseAlgorithm, task: str, seed: int, episodes: int = EVALUATION_EPISODES) -> float:
    """The mean return of deterministic episodes or, on a task with goals, the share that end in success."""
    if task in everyday.TASKS:
        return round(float(everyday.score(everyday.TASKS[task], model)), 2)
    env = make_vec_env(partial(tasks.make, task), min(episodes, 10), seed=seed + 500)
    if wrapper := model.get_vec_normalize_env():
        env = VecNormalize(VecFrameStack(env, 4) if isinstance(wrapper.venv, VecFrameStack) else env, training=False)
        sync_envs_normalization(model.env, env)
    if has_goals(env.observation_space):
        successes = []
        evaluate_policy(
            model,
            env,
            episodes,
            use_masking=False,
            callback=lambda now, _: now["done"] and successes.append(now["info"]["is_success"]),
        )
        return round(float(np.mean(successes)), 2)
    return round(float(evaluate_policy(model, env, episodes, use_masking=env.has_attr("action_masks"))[0]), 2)


def gait(model: BaseAlgorithm, task: str, seed: int) -> Record:
    """Of 20 deterministic episodes: the share that reach the time limit, and the mean speed in m/s."""
    env, speeds = make_vec_env(partial(tasks.make, task), 10, seed=seed + 600), []
    _, lengths = evaluate_policy(
        model,
        env,
        20,
        use_masking=False,
        return_episode_rewards=True,
        callback=lambda now, _: speeds.append(now["info"]["x_velocity"]),
    )
    return dict(standing=float(np.mean(np.equal(lengths, 1000))), speed=round(float(np.mean(speeds)), 2))


def _off_policy_peer(policy: str, env: VecEnv, **common: Any) -> BaseAlgorithm:
    """For a short run on a drawn task. It trains as much for each step however many environments there are."""
    if has_goals(env.observation_space):
        common |= dict(replay_buffer_class=HerReplayBuffer, learning_starts=2048, gamma=0.95)
    else:
        env = VecNormalize(env, norm_obs=isinstance(env.observation_space, spaces.Box))
    common |= dict(env=env, buffer_size=50_000)
    if isinstance(env.action_space, spaces.Discrete):
        short_run = dict(learning_rate=1e-3, batch_size=128, target_update_interval=250, exploration_fraction=0.3)
        return DQN(policy, gradient_steps=-1, **short_run, **common)
    sac = SAC if has_goals(env.observation_space) else import_module("sbx").SAC
    return sac(policy, gradient_steps=env.num_envs, learning_rate=1e-3, **common)


def make_agent(agent: str, task: str, env: VecEnv, seed: int, **settings: Any) -> BaseAlgorithm:
    common: dict[str, Any] = dict(seed=seed, device="cpu") | settings
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    policy = "CnnPolicy" if task.endswith("picture") else policy
    if agent in OURS:
        algorithm, own = OURS[agent]
        return algorithm(policy, env, **own, **common)
    if agent == "Stock PPO":  # which needs masks on some tasks
        return (MaskablePPO if env.has_attr("action_masks") and not isinstance(env.action_space, spaces.Box) else PPO)(
            policy, env, **common
        )
    if agent in ("SAC", "SBX's SAC"):
        return (SAC if agent == "SAC" else import_module("sbx").SAC)("MlpPolicy", env, buffer_size=200_000, **common)
    if agent == "SAC with HER":
        her = dict(
            replay_buffer_class=HerReplayBuffer, buffer_size=200_000, learning_starts=1000, gamma=0.95, learning_rate=1e-3
        )
        return SAC("MultiInputPolicy", env, **her, **common)
    if agent == "SAC or DQN":
        return _off_policy_peer(policy, env, **common)
    if agent == "DQN":
        return DQN(env=env, **zoo_settings("dqn", task), **common)
    if agent == "RecurrentPPO":
        return RecurrentPPO(env=VecNormalize(env), **zoo_settings("ppo_lstm", task), **common)
    if agent == "PPO, four frames":
        return PPO(env=VecNormalize(VecFrameStack(env, 4)), **zoo_settings("ppo", task.replace("NoVel", "")), **common)
    n_steps = PEER_BATCH // env.num_envs
    if agent == "PPO, 8 environments":
        return PPO("MlpPolicy", env, n_steps=n_steps, **common)
    if agent == "PPO":
        return PPO("MlpPolicy", VecNormalize(env), n_steps=n_steps, **common)
    trpo = ZOO_TRPO | dict(target_kl=0.04 if task.startswith("HalfCheetah") else 0.01)
    return TRPO("MlpPolicy", VecNormalize(env), n_steps=n_steps, **trpo, **common)


class Recorder(BaseCallback):
    """For each hundredth of the run: the episodes that ended in it, their total return, and the CPU time at its end."""

    def __init__(self, steps: int, evaluate: Callable[[], float]):
        super().__init__()
        self.evaluate, self.checkpoints = evaluate, []
        self.width = steps / N_BINS
        self.episodes, self.returns, self.cpu = np.zeros((3, N_BINS))
        self.start = time.process_time()

    def _on_step(self) -> bool:
        index = int((self.num_timesteps - 1) / self.width)
        if index == N_BINS:
            return False
        if self.num_timesteps % CHECKPOINT == 0 and self.width * N_BINS >= LONG_RUN:
            before = time.process_time()
            self.checkpoints.append(self.evaluate())
            self.start += time.process_time() - before
        self.cpu[index] = time.process_time() - self.start
        for env in self.locals["dones"].nonzero()[0]:
            self.episodes[index] += 1
            self.returns[index] += self.locals["infos"][env]["episode"]["r"]
        return True


def learn(model: BaseAlgorithm, steps: int, callback: BaseCallback | None = None) -> Record:
    """Gives the ``alarms`` that it raised, if there were any."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(steps, callback=callback)
    alarms = [name for name, words in ALARMS.items() if any(words in str(each.message) for each in caught)]
    return dict(alarms=alarms) if alarms else {}


def train(
    agent: str,
    task: str,
    seed: int,
    steps: int,
    n_envs: int,
    learner: str = "",
    n_eval: int = EVALUATION_EPISODES,
    **settings: Any,
) -> Record:
    """``final`` is the mean return of ``n_eval`` deterministic episodes at the end. ``learner`` only marks the record."""
    th.set_num_threads(1)
    warnings.filterwarnings("ignore", message=".*out of date")
    model = make_agent(agent, task, make_vec_env(partial(tasks.make, task), n_envs, seed=seed), seed, **settings)
    alarms = learn(model, steps, recorder := Recorder(steps, partial(evaluate, model, task, seed, n_eval)))
    return dict(
        **alarms,
        final=recorder.evaluate(),
        checkpoints=recorder.checkpoints,
        **(gait(model, task, seed) if agent in OURS and task.startswith(WALKERS) else {}),
        episodes=recorder.episodes.astype(int).tolist(),
        returns=recorder.returns.round(1).tolist(),
        cpu=recorder.cpu.round(2).tolist(),
    )
