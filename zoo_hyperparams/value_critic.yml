# The entries of CRPN and ACRPN with the value critic: --conf-file value_critic.yml
# Stored studies were searched on top of them, so do not change them.

default: &default
  policy: MlpPolicy
  critic: value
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
CartPole-v1: {<<: *default, n_timesteps: !!float 1e5}
Acrobot-v1: {<<: *default, n_timesteps: !!float 2e5}
Pendulum-v1: {<<: *default, n_timesteps: !!float 3e5}
MountainCar-v0: {<<: *default, n_timesteps: !!float 1e6}
MountainCarContinuous-v0: {<<: *default, n_timesteps: !!float 3e5}

# MuJoCo
InvertedPendulum-v4: &InvertedPendulum {<<: *default, n_timesteps: !!float 2e5}
InvertedPendulum-v5: *InvertedPendulum
InvertedDoublePendulum-v4: &InvertedDoublePendulum {<<: *default, n_timesteps: !!float 5e5}
InvertedDoublePendulum-v5: *InvertedDoublePendulum
Reacher-v4: &Reacher {<<: *default, n_timesteps: !!float 1e6}
Reacher-v5: *Reacher
Pusher-v5: {<<: *default, n_timesteps: !!float 1e6}
Swimmer-v4: &Swimmer {<<: *default, n_timesteps: !!float 1e6, gamma: 0.9999}  # the discount that the Zoo gives its own algorithms here
Swimmer-v5: *Swimmer
Hopper-v4: &Hopper {<<: *default, n_timesteps: !!float 1e6}
Hopper-v5: *Hopper
Walker2d-v4: &Walker2d {<<: *default, n_timesteps: !!float 1e6}
Walker2d-v5: *Walker2d
HalfCheetah-v4: &HalfCheetah {<<: *default, n_timesteps: !!float 1e6}
HalfCheetah-v5: *HalfCheetah
Ant-v4: &Ant {<<: *default, n_timesteps: !!float 1e6}
Ant-v5: *Ant
HumanoidStandup-v4: &HumanoidStandup {<<: *default, n_timesteps: !!float 2e6}
HumanoidStandup-v5: *HumanoidStandup
# Tuned for a million steps: larger batches and steps, and a wider critic that is fitted gently and leaned on more
Humanoid-v4: &Humanoid
  <<: *default
  n_steps: 512
  target_kl: 0.1
  adaptive_kl: false
  alpha: 0.3
  momentum: 0.2
  gamma: 0.99
  gae_lambda: 0.65
  learning_rate: !!float 5e-4
  n_critic_updates: 5
  batch_size: 256
  policy_kwargs: {log_std_init: -1.27, net_arch: {pi: [64, 64], vf: [256, 256]}}
Humanoid-v5: *Humanoid
