"""The ``sb3-crpn`` command: the Zoo's scripts, run after registration."""

import argparse
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from sb3_crpn import __version__
from sb3_crpn.patching import overriding
from sb3_crpn.zoo import ALGORITHMS, register

#: Modules with an entry function of the command's name
FUNCTIONS = {
    "train": "rl_zoo3.train",
    "enjoy": "rl_zoo3.enjoy",
    "plot_train": "rl_zoo3.plots.plot_train",
    "all_plots": "rl_zoo3.plots.all_plots",
    "plot_from_file": "rl_zoo3.plots.plot_from_file",
}
SCRIPTS = ("record_video", "record_training", "benchmark", "push_to_hub", "load_from_hub")
#: How the Zoo's scripts start each other, in processes that would not know our algorithms
CHILDREN = {("python", "enjoy.py"): "enjoy", ("python", "-m", "rl_zoo3.record_video"): "record_video"}


def _run_script(command: str) -> None:
    import huggingface_hub.errors
    import huggingface_hub.repocard

    call, save_metadata = subprocess.call, huggingface_hub.repocard.metadata_save

    def call_ours(arguments: list[str], **options: Any) -> int:
        for start, child in CHILDREN.items():
            if tuple(arguments[: len(start)]) == start:
                arguments = [sys.executable, "-m", "sb3_crpn.zoo.cli", child, *arguments[len(start) :]]
        if command == "record_training":
            _check_ffmpeg(folder=arguments[arguments.index("-o") + 1])
        return call(arguments, **options)

    def save_card(path: Path, metadata: dict[str, Any]) -> None:
        card = path.read_text(encoding="utf-8")
        if any(f"--algo {name} " in card for name in ALGORITHMS):
            card = card.replace("python -m rl_zoo3.", "sb3-crpn ").replace(
                "pip install rl_zoo3", 'pip install ".[zoo]"  # in a clone of sb3-crpn'
            )
        path.write_text(card, encoding="utf-8")
        save_metadata(path, metadata)

    def generate_metadata(*arguments: Any) -> dict[str, Any]:
        """The Zoo imports it by this name, which later releases of its hub package have dropped."""
        return import_module("huggingface_sb3.push_to_hub")._generate_metadata(*arguments).to_dict()

    changes: dict[str, dict[str, Any]] = {
        "benchmark": {"subprocess.call": call_ours},
        "record_training": {"subprocess.call": call_ours},
        "push_to_hub": {"huggingface_hub.repocard.metadata_save": save_card},
        # It takes a missing vec_normalize.pkl for an error of `requests`, which the hub's client no longer raises.
        # An outage is another error, and must not pass for a run without normalization.
        "load_from_hub": {"requests.exceptions.HTTPError": huggingface_hub.errors.RemoteEntryNotFoundError},
    }
    with ExitStack() as stack:
        for target, replacement in changes.get(command, {}).items():
            module, _, name = target.rpartition(".")
            stack.enter_context(overriding(import_module(module), name, replacement))
        if command == "push_to_hub":
            vars(import_module("huggingface_sb3.push_to_hub")).setdefault("generate_metadata", generate_metadata)
        runpy.run_module(f"rl_zoo3.{command}", run_name="__main__")


def _check_ffmpeg(folder: str) -> None:
    if not shutil.which("ffmpeg"):
        sys.exit("record_training joins its videos with ffmpeg, which is not on the PATH. Install it, or use record_video.")
    if shlex.quote(folder := folder.replace("\\", "/")) != folder:
        sys.exit(f"The Zoo hands {folder!r} to a shell unquoted. Choose a folder without spaces or symbols, with -o.")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="sb3-crpn",
        description="RL Baselines3 Zoo with crpn, acrpn and reinforce. For a command's flags: sb3-crpn COMMAND --help",
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=[*FUNCTIONS, *SCRIPTS])
    command = parser.parse_args(sys.argv[1:2]).command
    try:
        register()
    except ImportError as error:
        sys.exit(str(error))
    sys.argv[:2] = [f"sb3-crpn {command}"]
    sys.path.append("")  # as with `python train.py`, --gym-packages and wrappers may be in the current folder
    run = partial(_run_script, command) if command in SCRIPTS else getattr(import_module(FUNCTIONS[command]), command)
    copy_context().run(run)  # so that its test environment's masks end with it


if __name__ == "__main__":
    main()
