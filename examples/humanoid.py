"""Train Humanoid with the defaults, save the model, load it and evaluate it."""

import argparse
from pathlib import Path

import gymnasium as gym
from PIL import Image
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_crpn import CRPN

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200_000)
parser.add_argument("--output", type=Path, default=Path("logs"))
parser.add_argument("--gif", type=Path, help="also draw the walk, which needs OpenGL")
args = parser.parse_args()

model = CRPN("MlpPolicy", "Humanoid-v4", tensorboard_log=str(args.output / "tensorboard"), seed=1000)
model.learn(args.steps, progress_bar=True)
model.save(args.output / "crpn_humanoid")

loaded, returns = CRPN.load(args.output / "crpn_humanoid"), {}
for deterministic in (True, False):  # a policy can come to lean on its noise
    returns[deterministic], std = evaluate_policy(loaded, model.get_env(), 10, deterministic=deterministic)
    print(f"Return over 10 episodes, {deterministic=}: {returns[deterministic]:.0f} +/- {std:.0f}")
print(f"Model: {args.output / 'crpn_humanoid.zip'}\nCurves: tensorboard --logdir {args.output / 'tensorboard'}")

if args.gif:  # steps 300 to 500 of the first episode that gets that far, played in the better of those two ways
    env = gym.make("Humanoid-v4", render_mode="rgb_array", width=200, height=200, camera_name="track")
    for seed in range(10):
        (obs, _), frames = env.reset(seed=seed), []
        for step in range(500):
            obs, _, fallen, *_ = env.step(model.predict(obs, deterministic=returns[True] >= returns[False])[0])
            if fallen:
                break
            if step >= 300 and step % 4 == 0:
                frames.append(Image.fromarray(env.render()).quantize(48))
        else:
            frames[0].save(args.gif, save_all=True, append_images=frames[1:], duration=60, loop=0)
            break
    env.close()
