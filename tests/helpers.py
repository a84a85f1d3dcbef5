"""Small environments, the exactly solved MDPs, and ways to look at a model."""

import copy
import itertools
import json
import multiprocessing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv
from torch.utils._pytree import tree_leaves

from benchmarks import everyday
from sb3_crpn import ACRPN, CRPN
from sb3_crpn.actions import ACTION_MODELS
from sb3_crpn.critics.base import Data
from sb3_crpn.critics.sampling import ReplaySampler
from sb3_crpn.policies import LinearPolicy
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.batch import Batch, map_obs
from sb3_crpn.rollouts.rollout import Rollout

ROOT = Path(__file__).parents[1]
MDPS = json.loads((ROOT / "tests/data/exact_mdps.json").read_text())
UNBIASED = CRPN.PAPER_KWARGS | dict(normalize_advantage=False, discount_from_start=True, solver="dense")


class Toy(gym.Env):
    """Random observations. By default the reward is for a first action component near 0.5."""

    def __init__(self, observation_space=None, action_space=None, length=8, reward=None, truncate=False):
        self.observation_space = observation_space or spaces.Box(-1, 1, (4,))
        self.action_space = action_space or spaces.Box(-1, 1, (2,))
        self.length, self.truncate = length, truncate
        self.reward = reward or (lambda env, action: -abs(float(np.ravel(action)[0]) - 0.5))
        self.total = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.age = 0
        return self.observation_space.sample(), {"options": options}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action, dtype=self.action_space.dtype))
        self.age, self.total = self.age + 1, self.total + 1
        over = self.age >= self.length
        return (
            self.observation_space.sample(),
            self.reward(self, action),
            over and not self.truncate,
            over and self.truncate,
            {},
        )


class Masked(Toy):
    """Forbids one value of each choice, afresh at each step."""

    def __init__(self, action_space):
        super().__init__(action_space=action_space)
        bits = isinstance(action_space, spaces.MultiBinary)
        self.sizes = (
            [2] * action_space.n
            if bits
            else np.ravel(getattr(action_space, "nvec", None) if action_space.shape else action_space.n)
        )

    def action_masks(self):
        return np.concatenate([np.arange(size) != (self.total + i) % size for i, size in enumerate(self.sizes)])

    def step(self, action):
        assert self.action_masks()[np.cumsum([0, *self.sizes[:-1]]) + np.ravel(action).astype(int)].all(), "illegal"
        return super().step(action)


class Copy(gym.Env):
    """One-step episodes in which the action should be ``gain`` times the first observation. Doing nothing scores -1/3."""

    def __init__(self, unit=1.0, low=-1.0, high=1.0, gain=1.0, offset=0.0):
        self.unit, self.gain, self.offset = unit, gain, offset
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(low, high, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 2)
        return np.float32(self.state * self.unit + self.offset), {}

    def step(self, action):
        return np.zeros(2, np.float32), -(float(action[0] / self.gain - self.state[0]) ** 2), True, False, {}


class Invest(everyday.Task):
    """A unit spent returns 2.5, and has paid for itself after 51 steps. Episodes last 500."""

    length, observation_space, action_space = 500, spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (1,))

    def start(self):
        self.capital = self.rng.uniform(0, 0.5)

    def observe(self):
        return np.float32([self.capital])

    def act(self, action):
        reward = 2.5 * self.capital - action[0]
        self.capital += 0.01 * (action[0] - self.capital)
        return reward

    def rule(self, obs):
        return np.float32([1])


def follow(obs, action, rng):
    return -((action[0] - 0.7 * obs[0]) ** 2)


class Bandit(gym.Env):
    """One-step episodes, in which the observation is ``draw(rng)`` and the reward ``pay(obs, action, rng)``."""

    def __init__(self, pay=follow, draw=None, observations=None, actions=None):
        self.pay, self.draw = pay, draw or (lambda rng: rng.uniform(-1, 1, 1).astype(np.float32))
        self.observation_space, self.action_space = observations or spaces.Box(-1, 1, (1,)), actions or spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.draw(self.np_random)
        return self.obs, {}

    def step(self, action):
        return self.obs, float(self.pay(self.obs, action, self.np_random)), True, False, {}


def learned(env, steps, **settings):
    """With the defaults or, for the settings of another critic, with as many updates and ACRPN's short solves."""
    algorithm = partial(ACRPN, n_steps=32, **settings) if settings else CRPN
    return algorithm("MlpPolicy", DummyVecEnv([env] * 8), seed=0).learn(steps)


def bandits(*args, **kwargs):
    return DummyVecEnv([lambda: Bandit(*args, **kwargs)] * 8)


GRID = np.linspace(-1, 1, 21, dtype=np.float32)[:, None]


def act(model, obs=GRID):
    return model.predict(obs, deterministic=True)[0]


def following_error(model):
    """On a ``Bandit`` that pays by ``follow``. Doing nothing has 0.37."""
    return np.abs(act(model)[:, :1] - 0.7 * GRID).mean()


def score(model, env, episodes=100):
    return evaluate_policy(model, make_vec_env(env, 4, seed=99), episodes)[0]


class Tabular(gym.Env):
    def __init__(self, mdp):
        self.mdp, self.cumulative = mdp, np.cumsum(mdp["transitions"], axis=2)
        self.one_hot = np.eye(len(mdp["logits"]), dtype=np.float32)[mdp["observation"]]
        self.observation_space, self.action_space = spaces.Box(0, 1, self.one_hot.shape[1:]), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.age = np.cumsum(self.mdp["start"]).searchsorted(self.np_random.random()), 0
        return self.one_hot[self.state], {}

    def step(self, action):
        reward = self.mdp["rewards"][self.state][action]
        self.state, self.age = self.cumulative[self.state, action].searchsorted(self.np_random.random()), self.age + 1
        return self.one_hot[self.state], reward, self.mdp["terminal"][self.state], self.age == self.mdp["horizon"], {}


def tabular_model(mdp, algorithm=CRPN, n_envs=4, seed=0, **kwargs):
    model = algorithm(
        "LinearPolicy", make_vec_env(lambda: Tabular(mdp), n_envs), **kwargs | dict(gamma=mdp["gamma"], seed=seed)
    )
    model.policy.action_net.weight.data = th.tensor(mdp["logits"], device=model.device).T.contiguous()
    return model


def exact_derivatives(mdp):
    """The cost's gradient and Hessian, in the order of a linear layer's weights."""
    order = np.arange(len(mdp["gradient"])).reshape(-1, 2).T.ravel()
    return -th.tensor(mdp["gradient"], dtype=th.float64)[order], -th.tensor(mdp["hessian"], dtype=th.float64)[order][:, order]


def trajectories(mdp, logits=None):
    """Every trajectory as (probability, [(state, action, reward), ...])."""
    policy = th.tensor(mdp["logits"] if logits is None else logits, dtype=th.float64).softmax(1).numpy()

    def extend(probability, state, steps):
        if mdp["terminal"][state] or len(steps) == mdp["horizon"]:
            yield probability, steps
            return
        for action, following in itertools.product(range(2), range(len(mdp["start"]))):
            if chance := policy[mdp["observation"][state], action] * mdp["transitions"][state][action][following]:
                yield from extend(probability * chance, following, [*steps, (state, action, mdp["rewards"][state][action])])

    return [path for state, chance in enumerate(mdp["start"]) if chance for path in extend(chance, state, [])]


def true_return(mdp, logits):
    return sum(p * mdp["gamma"] ** t * step[2] for p, steps in trajectories(mdp, logits) for t, step in enumerate(steps))


def enumerated(mdp, baseline=lambda state: 0.0):
    """A float64 actor, and a batch of all trajectories whose weights carry their probabilities."""
    env = Tabular(mdp)
    policy = LinearPolicy(env.observation_space, env.action_space, lambda _: 0.0).double()
    policy.features_extractor.register_forward_hook(lambda module, inputs, output: output.double())
    policy.action_net.weight.data = th.tensor(mdp["logits"], dtype=th.float64).T.contiguous()
    rows = [
        (state, action, t == 0, p * (-sum(mdp["gamma"] ** h * s[2] for h, s in enumerate(steps) if h >= t) - baseline(state)))
        for p, steps in trajectories(mdp)
        for t, (state, action, _) in enumerate(steps)
    ]
    states, actions, starts, weights = map(np.array, zip(*rows, strict=True))
    batch = Batch(th.as_tensor(env.one_hot[states]), th.as_tensor(actions), starts, weights)
    return Actor(policy, batch.obs, batch.actions), batch


def dense(operator, like):
    return th.stack([operator(unit) for unit in th.eye(len(like)).to(like)])


def state_of(model):
    """Copies of all weights, statistics, optimizer moments and the parts' state."""
    parameters = model.get_parameters()
    parameters["policy.optimizer"] = parameters["policy.optimizer"]["state"]
    return [th.as_tensor(leaf).clone() for leaf in tree_leaves(parameters) if isinstance(leaf, th.Tensor | float)]


def steps_of(model):
    return Rollout.from_buffer(model.rollout_buffer).steps


def collect(model):
    """One rollout, with no update."""
    model.learn(0, reset_num_timesteps=False)
    model.collect_rollouts(model.env, model._init_callback(None), model.rollout_buffer, model.n_steps)
    return Rollout.from_buffer(model.rollout_buffer)


def contents(replay):
    """Its steps, oldest first."""
    return replay.at(replay.steps())._asdict() | dict(next_obs=replay.observations(replay.following(replay.steps())))


def data_of(model):
    """Of a new rollout."""
    rollout = collect(model)
    return Data(rollout.steps, model._normalization(), rollout, model._replay(), model._hindsight())


def sampler_of(model):
    data, critic = data_of(model), model._parts.critic
    actions = ACTION_MODELS[model._recipe.action_model](model.policy)
    return ReplaySampler(data, critic.network, actions, actor_of(model), model._rng)


def same(first, second):
    return len(first) == len(second) and all(th.equal(a, b) for a, b in zip(first, second, strict=True))


def actor_of(model):
    obs = copy.deepcopy(model.observation_space).sample()
    return Actor.at(model.policy, map_obs(lambda x: np.asarray(x)[None], obs))


def actor_vector(model):
    return actor_of(model).vector()


def logged(model, steps, **kwargs):
    """Train, and return each update's log."""
    rows = []
    model.dump_logs = lambda iteration: rows.append(dict(model.logger.name_to_value))
    try:
        model.learn(steps, **kwargs)
    finally:
        del model.dump_logs
    return rows


def forked(function):
    """A process that runs ``function``, and is spared the seconds that importing torch takes. It cannot use CUDA."""
    process = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(200)
    return process.exitcode


class Hook(BaseCallback):
    def __init__(self, step=lambda callback: True, rollout_end=lambda callback: None):
        super().__init__()
        self.step, self.rollout_end = step, rollout_end

    def _on_step(self):
        return self.step(self) is not False

    def _on_rollout_end(self):
        self.rollout_end(self)


class Given:
    """A critic of continuous actions whose heads are all ``q``."""

    def __init__(self, q):
        self.q = q

    def __call__(self, actions):
        return self.q(actions)[:, None]

    def heads(self, actions, *names):
        return dict.fromkeys(names, self(actions))
