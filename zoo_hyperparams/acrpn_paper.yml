# Table 2 of Maniyar et al. (2024): --conf-file acrpn_paper.yml
# The paper trains for 1,000 updates. The Zoo counts steps, so n_timesteps is only of that order.

CartPole-v1: &paper
  policy: LinearPolicy
  n_envs: 5
  n_timesteps: !!float 2e7
  n_episodes: 50
  alpha: !!float 1e3
  target_kl: null
  solver: gradient_descent
  hessian: paper
  shrink_hessian: false
  norm: euclidean
  momentum: 0.0
  use_critic: false
  gamma: 0.99
  normalize_advantage: episode
  normalize_observations: false
  scale_actions: false

Reacher-v4: &reacher
  <<: *paper
  policy: SoftmaxMlpPolicy
  policy_kwargs: {net_arch: [32, 32]}
  n_envs: 10
  n_timesteps: !!float 5e6
  n_episodes: 100
  alpha: !!float 1e4

Humanoid-v4:
  <<: *reacher
  policy_kwargs: {net_arch: [64, 64]}
  n_timesteps: !!float 1e7
