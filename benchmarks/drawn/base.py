"""What all families share: how a task is drawn, played and scored."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Policy = Callable[[Any], Any]


def between(rng: np.random.Generator, low: float, high: float) -> float:
    """Uniform in the logarithm."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


class Drawn(gym.Env):
    """
    A family works in units of order 1. This class then draws what any user might vary: the unit of the rewards, the range of
    a Box of actions, and the number of environments.

    :ivar steps: How many a learner gets
    :ivar episodes: How many a score is taken over
    :ivar noise: The deviation of what is added to each reward. A score leaves it out.
    :ivar terminates: Whether the time limit is reported as a termination
    :ivar over: ``act`` sets it to end the episode
    :ivar facts: What was drawn, for a reader
    """

    steps, episodes, length = 12_288, 20, 100
    noise, terminates = 0.0, False

    def __init__(self, seed: int):
        self.facts: dict[str, Any] = {}
        self.scoring = False
        name = type(self).__name__.encode()
        self.draw(np.random.default_rng([seed, *name]))
        rng = np.random.default_rng([seed, *name, 1])
        self.n_envs, self.reward_unit = int(rng.choice([1, 1, 4, 16])), float(rng.choice([1, 1, 0.01, 100]))
        self.action_unit, self.action_shift = [(1.0, 0.0), (1.0, 0.0), (0.05, 0.0), (50.0, 50.0)][rng.integers(4)]
        self.facts["n_envs"] = self.n_envs
        if isinstance(own := self.action_space, spaces.Box):
            self.action_space = spaces.Box(*(np.float32(self._outward(bound)) for bound in (own.low, own.high)))
            self.facts["action_unit"] = self.action_unit

    def draw(self, rng: np.random.Generator) -> None:
        """Make the task, with its spaces."""
        raise NotImplementedError

    def start(self) -> None:
        """Begin an episode, with ``self.rng``."""
        raise NotImplementedError

    def observe(self) -> Any:
        raise NotImplementedError

    def act(self, action: Any) -> float:
        """Take a step, and give its reward without the noise."""
        raise NotImplementedError

    def best(self) -> Any:
        """The best action in the true state."""
        raise NotImplementedError

    def idle(self) -> Any:
        """Doing nothing or, among choices that have no such one, taking each in turn."""
        space = self.action_space
        return self.age % space.n if isinstance(space, spaces.Discrete) else np.zeros(space.shape)

    def _outward(self, action: Any) -> Any:
        return self.action_unit * action + self.action_shift if isinstance(self.action_space, spaces.Box) else action

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.age, self.over, self.rng = 0, False, self.np_random
        self.start()
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if isinstance(space := self.action_space, spaces.Box):
            action = (np.minimum(np.maximum(action, space.low), space.high) - self.action_shift) / self.action_unit
        reward = float(self.act(action)) + self.noise * self.rng.normal() * (not self.scoring)
        self.age += 1
        late = self.age == self.length and not self.over
        return (
            self.observe(),
            self.reward_unit * reward,
            self.over or (late and self.terminates),
            late and not self.terminates,
            {},
        )

    def mean_return(self, policy: Policy) -> float:
        """Over fixed episodes."""
        self.scoring, total = True, 0.0
        for episode in range(self.episodes):
            obs, ended = self.reset(seed=1000 + episode)[0], False
            while not ended:
                obs, reward, *ends, _ = self.step(policy(obs))
                total, ended = total + reward, any(ends)
        return total / self.episodes

    def playing(self, rule: Callable[[], Any]) -> Policy:
        """A rule in the family's own units, such as ``best``."""
        return lambda _: self._outward(rule())

    def share(self, found: float, idle: float, best: float) -> float:
        return (found - idle) / (best - idle)

    def score(self, policy: Policy) -> float:
        """0 for doing nothing and 1 for the best policy, and no less than -1."""
        returns = (self.mean_return(each) for each in (policy, self.playing(self.idle), self.playing(self.best)))
        return float(np.clip(self.share(*returns), -1, 1))


class Costly(Drawn):
    """Its costs span orders of magnitude, so their logarithms are compared."""

    def share(self, found: float, idle: float, best: float) -> float:
        return float(np.log(idle / found) / np.log(idle / best))
