"""The ``sb3-crpn`` command: the Zoo's scripts, run after registration."""

import argparse
import runpy
import sys
from importlib import import_module

from sb3_crpn import __version__
from sb3_crpn.zoo import register

COMMANDS = {
    "train": "rl_zoo3.train",
    "enjoy": "rl_zoo3.enjoy",
    "record_video": "rl_zoo3.record_video",
    "plot_train": "rl_zoo3.plots.plot_train",
    "all_plots": "rl_zoo3.plots.all_plots",
    "plot_from_file": "rl_zoo3.plots.plot_from_file",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="sb3-crpn",
        description="RL Baselines3 Zoo with crpn, acrpn and reinforce. For a command's flags: sb3-crpn COMMAND --help",
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(sys.argv[1:2]).command
    try:
        register()
    except ImportError as error:
        sys.exit(str(error))
    sys.argv[:2] = [f"sb3-crpn {command}"]
    sys.path.append("")  # as with `python train.py`, --gym-packages and wrappers may be in the current folder
    if command == "record_video":  # it has no entry function
        runpy.run_module(COMMANDS[command], run_name="__main__")
    else:
        getattr(import_module(COMMANDS[command]), command)()


if __name__ == "__main__":
    main()
