"""The Zoo's experiment manager and flags, extended."""

import argparse
import inspect
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from optuna.samplers import BaseSampler
from rl_zoo3.exp_manager import ExperimentManager

from sb3_crpn.algorithms import settings
from sb3_crpn.tuning import CubicSampler
from sb3_crpn.zoo import ALGORITHMS

EXTRA_CHOICES = {"--sampler": "cubic", "--vec-env": "ray"}
ZOO_COUNTS = ("n_timesteps", "n_envs", "frame_stack")
ZOO_KEYS = (*ZOO_COUNTS, "normalize", "env_wrapper", "vec_env_wrapper", "callback", "env_kwargs", "monitor_kwargs")


class _Parser(argparse.ArgumentParser):
    def add_argument(self, *flags: Any, **kwargs: Any) -> argparse.Action:
        if flags[0] in EXTRA_CHOICES:
            kwargs["choices"] = [*kwargs["choices"], EXTRA_CHOICES[flags[0]]]
        return super().add_argument(*flags, **kwargs)


# The Zoo builds its parser inside train(), so the only way to its choices is through its name for the module
argparse_with_our_choices = SimpleNamespace(**vars(argparse) | {"ArgumentParser": _Parser})


def _packaged(name: str) -> Path:
    return Path(str(files("sb3_crpn.zoo.hyperparams") / name))


class Manager(ExperimentManager):
    """Leaves the Zoo's own algorithms as they are, but for the extra sampler and vector environment."""

    def __init__(self, *args: Any, **kwargs: Any):
        arguments = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        use_ray = arguments.get("vec_env_type") == "ray"
        if use_ray:
            del arguments["vec_env_type"]
        if arguments["algo"] in ALGORITHMS:
            config = arguments.get("config") or ""
            if not config:
                arguments["config"] = str(_packaged(f"{arguments['algo']}.yml"))
            elif not Path(config).exists() and _packaged(config).is_file():
                arguments["config"] = str(_packaged(config))
        super().__init__(**arguments)
        if use_ray:
            from sb3_crpn.distributed import RayVecEnv

            self.vec_env_class = RayVecEnv  # type: ignore[assignment]

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Check names and read numbers before anything is built. The run's config.yml keeps the text as it was typed."""
        hyperparams, saved = super().read_hyperparameters()
        if self.algo in ALGORITHMS:
            algorithm = ALGORITHMS[self.algo]
            settings.check_names(algorithm.__name__, hyperparams, [*settings.argument_names(algorithm), *ZOO_KEYS])
            counts = {key: settings.COUNT(key, hyperparams[key]) for key in ZOO_COUNTS if hyperparams.get(key) is not None}
            hyperparams = hyperparams | settings.parse(hyperparams) | counts
            saved.update(counts)  # enjoy reads frame_stack from there
        return hyperparams, saved

    def _preprocess_schedules(self, hyperparams: dict[str, Any]) -> dict[str, Any]:  # type: ignore[override]
        return hyperparams if self.algo in ALGORITHMS else super()._preprocess_schedules(hyperparams)

    def _create_sampler(self, sampler_method: str) -> BaseSampler:
        return CubicSampler(seed=self.seed) if sampler_method == "cubic" else super()._create_sampler(sampler_method)
