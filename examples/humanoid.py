"""Train Humanoid with the defaults, save the model, load it and evaluate it."""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
from PIL import Image
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_crpn import CRPN

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200_000)
parser.add_argument("--output", type=Path, default=Path("logs"))
parser.add_argument("--gif", type=Path, help="also draw the walk, which needs OpenGL")
args = parser.parse_args()

model = CRPN("MlpPolicy", "Humanoid-v4", tensorboard_log=str(args.output / "tensorboard"), seed=10_000)
model.learn(args.steps, progress_bar=True)
model.save(args.output / "crpn_humanoid")

loaded, returns = CRPN.load(args.output / "crpn_humanoid"), {}
for deterministic in (True, False):  # a policy can come to lean on its noise
    speeds = []
    each, lengths = evaluate_policy(
        loaded,
        model.get_env(),
        10,
        deterministic=deterministic,
        return_episode_rewards=True,
        callback=lambda now, _, speeds=speeds: speeds.append(now["info"]["x_velocity"]),
    )
    returns[deterministic], falls = np.mean(each), sum(length < 1000 for length in lengths)
    print(f"Return over 10 episodes, {deterministic=}: {np.mean(each):.0f}, at {np.mean(speeds):.1f} m/s, with {falls} falls")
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
