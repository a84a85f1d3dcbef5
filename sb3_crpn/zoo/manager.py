"""The Zoo's experiment manager and flags, extended."""

import argparse
import inspect
import sys
from functools import partial
from importlib.resources import files
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import optuna
from gymnasium.envs.registration import find_highest_version, get_env_id
from optuna.samplers import BaseSampler
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import create_test_env
from stable_baselines3.common.vec_env import VecEnv

from sb3_crpn.migrations.studies import entries_of_study
from sb3_crpn.policies.prediction import MASK_SOURCE
from sb3_crpn.rollouts.masks import masks_if_any
from sb3_crpn.tuning import CubicSampler
from sb3_crpn.zoo import ALGORITHMS, entries
from sb3_crpn.zoo.search_spaces import critic_of

EXTRA_CHOICES = {"--sampler": "cubic", "--vec-env": "ray"}


class _Parser(argparse.ArgumentParser):
    def add_argument(self, *flags: Any, **kwargs: Any) -> argparse.Action:
        if flags[0] in EXTRA_CHOICES:
            kwargs["choices"] = [*kwargs["choices"], EXTRA_CHOICES[flags[0]]]
        if flags[0] == "--vec-env":
            super().add_argument(
                "--act-in-workers", action="store_true", help="Run the policy in Ray's workers (implies --vec-env ray)"
            )
        return super().add_argument(*flags, **kwargs)


# The Zoo builds its parser inside train(), so the only way to its choices is through its name for the module
argparse_with_our_choices = SimpleNamespace(**vars(argparse) | {"ArgumentParser": _Parser})


def _packaged(name: str) -> Path:
    return Path(str(files("sb3_crpn.zoo.hyperparams") / name))


def create_masking_test_env(*args: Any, **kwargs: Any) -> VecEnv:
    """``enjoy`` and the Zoo's other scripts pass ``predict`` no masks, so it reads those of the environment that they play."""
    env = create_test_env(*args, **kwargs)
    MASK_SOURCE.set(partial(masks_if_any, env))
    return env


class Manager(ExperimentManager):
    """Leaves the Zoo's own algorithms as they are, but for the extra sampler and vector environment."""

    def __init__(self, *args: Any, **kwargs: Any):
        arguments = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        in_workers = getattr(arguments["args"], "act_in_workers", False)
        if in_workers and arguments["algo"] not in ALGORITHMS:
            raise ValueError(
                f"--act-in-workers is for {', '.join(ALGORITHMS)}. Give {arguments['algo']} --vec-env ray instead."
            )
        if in_workers:
            arguments["hyperparams"] = (arguments.get("hyperparams") or {}) | dict(act_in_workers=True)
        if use_ray := in_workers or arguments.get("vec_env_type") == "ray":
            arguments.pop("vec_env_type", None)
        config = arguments.get("config") or ""
        if arguments["algo"] in ALGORITHMS and not Path(config).is_file():
            packaged = _packaged(config or f"{arguments['algo']}.yml")
            arguments["config"] = str(packaged) if packaged.is_file() else config
        super().__init__(**arguments)
        self._chose_policy = bool(config) or "policy" in (self.custom_hyperparams or {})
        self._critic: str | None = None
        if self.algo in ("crpn", "acrpn") and (trials := self._stored_trials()):
            self._critic, entries_file = critic_of(trials[0].params), entries_of_study(trials)
            self.config = str(_packaged(entries_file)) if entries_file and not config else self.config
        if use_ray:
            from sb3_crpn.distributed import RayVecEnv

            self.vec_env_class = RayVecEnv  # type: ignore[assignment]

    def _stored_trials(self) -> list[FrozenTrial]:
        storage: Any = self.storage
        if not (storage and self.study_name) or (storage.endswith(".log") and not Path(storage).exists()):
            return []
        storage = JournalStorage(JournalFileBackend(storage)) if storage.endswith(".log") else storage
        known = self.study_name in optuna.get_all_study_names(storage)
        trials = optuna.load_study(study_name=self.study_name, storage=storage).get_trials(deepcopy=False) if known else []
        return [trial for trial in trials if critic_of(trial.params)]

    def _preprocess_action_noise(self, hyperparams: dict[str, Any], saved: dict[str, Any], env: VecEnv) -> dict[str, Any]:
        """The Zoo's one call that has both the settings and an environment."""
        if self.algo in ALGORITHMS and not self._chose_policy and isinstance(env.observation_space, gym.spaces.Dict):
            hyperparams["policy"] = saved["policy"] = "MultiInputPolicy"
        if self.optimize_hyperparameters and self.algo in ("crpn", "acrpn"):
            self._critic = self._critic or vars(ALGORITHMS[self.algo](env=env, device="cpu", **hyperparams))["critic"]
        return super()._preprocess_action_noise(hyperparams, saved, env)

    def objective(self, trial: optuna.Trial) -> float:
        if self._critic:
            trial.set_user_attr("critic", self._critic)
            trial.set_user_attr("entries", Path(self.config).name)
        return super().objective(trial)

    def _read_as_typed(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The Zoo knows YAML only by a lower-case suffix, and in the locale's encoding. So it gets the entries as a module."""
        if Path(config := self.config).suffix.lower() not in (".yml", ".yaml"):
            return super().read_hyperparameters()
        module = ModuleType(f"the file {config!r}")
        vars(module).update(hyperparams=entries.read(config, self.env_name.gym_id, self._is_atari))
        self.config, sys.modules[module.__name__] = module.__name__, module
        try:
            return super().read_hyperparameters()
        finally:
            self.config = config
            del sys.modules[module.__name__]

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Check names and read numbers before anything is built. The run's config.yml keeps the text as it was typed."""
        if self.algo not in ALGORITHMS:
            return super().read_hyperparameters()
        typed, saved = self._read_as_typed()
        hyperparams, shared = entries.parse(ALGORITHMS[self.algo], typed)
        saved.update(shared)
        if hyperparams.get("n_timesteps") is None:
            if self.n_timesteps <= 0:
                raise ValueError(f"The entry in {self.config} has no n_timesteps. Add that key, or pass -n.")
            hyperparams["n_timesteps"] = saved["n_timesteps"] = self.n_timesteps
        if self.continue_training:  # where it acts is this run's choice, not the saved model's
            hyperparams.setdefault("act_in_workers", False)
        return hyperparams, saved

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        try:
            return super().create_envs(n_envs, eval_env, no_log)
        except ImportError as error:
            spec = gym.spec(self.env_name.gym_id)
            if (latest := find_highest_version(spec.namespace, spec.name)) == spec.version:
                raise
            raise ImportError(
                f"{spec.id} cannot be made here ({error}). Use {get_env_id(spec.namespace, spec.name, latest)}."
            ) from error

    def _preprocess_schedules(self, hyperparams: dict[str, Any]) -> dict[str, Any]:  # type: ignore[override]
        return hyperparams if self.algo in ALGORITHMS else super()._preprocess_schedules(hyperparams)

    def _preprocess_normalization(self, hyperparams: dict[str, Any]) -> dict[str, Any]:
        hyperparams = super()._preprocess_normalization(hyperparams)
        if self.normalize_kwargs.get("gamma") == "auto":  # VecNormalize then has its own, as when the entry names none
            del self.normalize_kwargs["gamma"]
        return hyperparams

    def _create_sampler(self, sampler_method: str) -> BaseSampler:
        if sampler_method == "cubic":
            return CubicSampler(seed=self.seed, n_startup_trials=self.n_startup_trials)
        return super()._create_sampler(sampler_method)
