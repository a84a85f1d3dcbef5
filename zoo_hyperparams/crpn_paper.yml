# Table 2 of Maniyar et al. (2024): --conf-file crpn_paper.yml
# The paper trains for 1,000 updates. The Zoo counts steps, so n_timesteps is only of that order.

CartPole-v1: &paper
  policy: LinearPolicy
  n_envs: 5
  n_timesteps: !!float 2e7
  n_episodes: 50
  alpha: !!float 1e3
  target_kl: null
  solver: newton_cg
  hessian: paper
  shrink_hessian: false
  norm: euclidean
  momentum: 0.0
  use_critic: false
  gamma: 0.99
  normalize_advantage: episode
  normalize_observations: false
  scale_actions: false
