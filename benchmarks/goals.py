"""Tasks with goals, for hindsight. Each step's info has `is_success`."""

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

TABLE = """
<mujoco>
  <option timestep="0.01" gravity="0 0 0"/>
  <default><geom condim="1"/><joint type="slide" range="-0.3 0.3"/></default>
  <worldbody>
    <body><geom size="0.03" mass="1"/><joint name="x" axis="1 0 0"/><joint name="y" axis="0 1 0"/></body>
    <body><geom size="0.04" mass="0.2"/><joint axis="1 0 0" damping="4"/><joint axis="0 1 0" damping="4"/></body>
  </worldbody>
  <actuator><velocity joint="x" kv="40"/><velocity joint="y" kv="40"/></actuator>
</mujoco>
"""


class Push(gym.Env):
    """A finger pushes a round puck over a table, for 50 steps. Each costs 1 unless the puck is within 5 cm of the goal."""

    observation_space = Dict(
        {key: Box(-2, 2, (size,)) for key, size in dict(observation=8, achieved_goal=2, desired_goal=2).items()}
    )
    action_space = Box(-1, 1, (2,))

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(TABLE)
        self.data = mujoco.MjData(self.model)

    def observe(self):
        finger, puck = np.float32(self.data.qpos).reshape(2, 2)
        return dict(
            observation=np.float32([*finger, *(puck - finger), *self.data.qvel]), achieved_goal=puck, desired_goal=self.goal
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        puck = self.goal = np.zeros(2)
        while min(np.linalg.norm(puck), np.linalg.norm(puck - self.goal)) < 0.1:
            puck, self.goal = np.float32(self.np_random.uniform(-0.15, 0.15, (2, 2)))
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[2:], self.age = puck, 0
        return self.observe(), {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.05)

    def step(self, action):
        self.data.ctrl[:], self.age = 0.6 * action, self.age + 1
        mujoco.mj_step(self.model, self.data, 5)
        reward = self.compute_reward((obs := self.observe())["achieved_goal"], self.goal, {})
        return obs, float(reward), False, self.age == 50, dict(is_success=bool(reward == 0))


class ShortCut(gym.Env):
    """
    A walk along eight cells costs 1 a step. A jump over four of them saves three steps, but one in four is a fall, which
    costs 30 and ends the episode. So it is never worth it, though every jump on the way to a reached goal has succeeded.
    """

    observation_space = Dict({key: Discrete(8) for key in ("observation", "achieved_goal", "desired_goal")})
    action_space = Discrete(3)

    def observe(self):
        return dict(observation=self.place, achieved_goal=self.place, desired_goal=self.goal)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.age = 0, int(self.np_random.integers(4, 8)), 0
        return self.observe(), {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * np.not_equal(achieved_goal, desired_goal)

    def step(self, action):
        fell = bool(action == 2 and self.np_random.random() < 0.25)
        self.place, self.age = min(max(self.place + (-1, 1, 4)[action] * (not fell), 0), 7), self.age + 1
        reached = self.place == self.goal
        return self.observe(), reached - 1.0 - 30 * fell, reached or fell, self.age == 20, dict(is_success=reached)
