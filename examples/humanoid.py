"""Train Humanoid with the defaults, save the model, load it and let it walk."""

import argparse
from pathlib import Path

from stable_baselines3.common.evaluation import evaluate_policy

from sb3_crpn import CRPN

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=150_000)
parser.add_argument("--output", type=Path, default=Path("logs"))
args = parser.parse_args()

model = CRPN("MlpPolicy", "Humanoid-v4", tensorboard_log=str(args.output / "tensorboard"), seed=0)
model.learn(args.steps, progress_bar=True)
model.save(args.output / "crpn_humanoid")

mean, std = evaluate_policy(CRPN.load(args.output / "crpn_humanoid"), model.get_env(), n_eval_episodes=10)
print(f"Return over 10 episodes: {mean:.0f} +/- {std:.0f}")
print(f"Model: {args.output / 'crpn_humanoid.zip'}\nCurves: tensorboard --logdir {args.output / 'tensorboard'}")
