# For CRPN and ACRPN. Unless it says more, an entry is the library's defaults and a training budget.
# Observations are standardized inside the policy, so no entry needs `normalize`.

default: &default
  policy: MlpPolicy
  n_envs: 8
  n_timesteps: !!float 1e6

# Not tuned. The wrapper and frame stack are those that the Zoo gives PPO.
atari:
  <<: *default
  policy: CnnPolicy
  n_timesteps: !!float 1e7
  frame_stack: 4
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]

# Classic control
CartPole-v1: {<<: *default, n_timesteps: !!float 5e4}
Acrobot-v1: {<<: *default, n_timesteps: !!float 1e5}
Pendulum-v1: {<<: *default, n_timesteps: !!float 3e4}
MountainCar-v0: {<<: *default, n_timesteps: !!float 2e5}
MountainCarContinuous-v0: {<<: *default, n_timesteps: !!float 3e4}

# Classic control with the velocities hidden
CartPoleNoVel-v1: {<<: *default, n_envs: 1, n_timesteps: !!float 3e4, memory: true}
PendulumNoVel-v1: {<<: *default, n_envs: 1, n_timesteps: !!float 2e4, memory: true}
MountainCarContinuousNoVel-v0: {<<: *default, n_envs: 1, n_timesteps: !!float 3e4, memory: true}

# With goals, and so with hindsight. It needs highway-env.
parking-v0: {<<: *default, policy: MultiInputPolicy, n_envs: 1, n_timesteps: !!float 5e4}

# Box2D
LunarLander-v3: {<<: *default, n_timesteps: !!float 2e5}
LunarLanderContinuous-v3: {<<: *default, n_timesteps: !!float 2e5}
BipedalWalker-v3: {<<: *default, n_timesteps: !!float 4e5}

# MuJoCo
InvertedPendulum-v4: &InvertedPendulum {<<: *default, n_timesteps: !!float 3e4}
InvertedPendulum-v5: *InvertedPendulum
InvertedDoublePendulum-v4: &InvertedDoublePendulum {<<: *default, n_timesteps: !!float 5e4}
InvertedDoublePendulum-v5: *InvertedDoublePendulum
Reacher-v4: &Reacher {<<: *default, n_timesteps: !!float 5e4}
Reacher-v5: *Reacher
Pusher-v5: {<<: *default, n_timesteps: !!float 1e5}
Swimmer-v4: &Swimmer {<<: *default, n_timesteps: !!float 2e5, gamma: 0.9999}  # the discount that the Zoo gives its own algorithms here
Swimmer-v5: *Swimmer
Hopper-v4: &Hopper {<<: *default, n_timesteps: !!float 1e5}
Hopper-v5: *Hopper
Walker2d-v4: &Walker2d {<<: *default, n_timesteps: !!float 2e5}
Walker2d-v5: *Walker2d
HalfCheetah-v4: &HalfCheetah {<<: *default, n_timesteps: !!float 2e5}
HalfCheetah-v5: *HalfCheetah
Ant-v4: &Ant {<<: *default, n_timesteps: !!float 2e5}
Ant-v5: *Ant
HumanoidStandup-v4: &HumanoidStandup {<<: *default, n_timesteps: !!float 1e5}
HumanoidStandup-v5: *HumanoidStandup
Humanoid-v4: &Humanoid {<<: *default, n_envs: 1, n_timesteps: !!float 2e5}
Humanoid-v5: *Humanoid
