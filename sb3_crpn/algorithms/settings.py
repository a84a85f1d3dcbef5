"""Parsing and checking settings, whether they come from a constructor, from ``load`` or from raw YAML."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from stable_baselines3.common.utils import LinearSchedule

from sb3_crpn.algorithms.recipes import CRITICS
from sb3_crpn.solvers import get_solver
from sb3_crpn.steps.norms import NORMS


@dataclass(frozen=True)
class Number:
    """A finite number that passes ``test``. Text is read as YAML users mean it: ``1e4``, or ``lin_1e4`` for a schedule."""

    expected: str
    test: Callable[[float], bool]
    whole: bool = False
    optional: bool = False
    schedule: bool = False
    auto: bool = False

    def __call__(self, name: str, value: Any) -> Any:
        text = value.strip().lower() if isinstance(value, str) else ""
        if self.auto and text == "auto":
            return text
        if self.optional and (value is None or text in ("none", "null")):
            return None
        if self.schedule and text.startswith("lin_"):
            return LinearSchedule(self.check(name, text.removeprefix("lin_")), 0.0, 1.0)
        if self.schedule and callable(value):
            self.at(name, value, 1.0)
            return value
        return self.check(name, value)

    def check(self, name: str, value: Any) -> Any:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not (math.isfinite(number) and self.test(number)) or (self.whole and not number.is_integer()):
            alternatives = ", or a schedule" * self.schedule + ", or 'auto'" * self.auto + ", or None" * self.optional
            raise ValueError(f"{name} must be {self.expected}{alternatives}, not {value!r}")
        return int(number) if self.whole else number

    def at(self, name: str, value: Any, progress_remaining: float) -> Any:
        """The setting's value now, if it is a schedule."""
        if not callable(value):
            return value
        now = value(progress_remaining)
        now = max(1, round(now)) if self.whole and 0 < now < math.inf else now
        return replace(self, schedule=False, optional=False, auto=False).check(
            f"{name} at progress_remaining={progress_remaining:.3g}", now
        )


def _one_of(*choices: Any) -> Callable[[str, Any], Any]:
    def parse(name: str, value: Any) -> Any:
        for choice in choices:
            if str(value).lower() == str(choice).lower() or (np.isscalar(value) and value == choice):
                return choice
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")

    return parse


def _solver(_name: str, value: Any) -> Any:
    value = value.lower() if isinstance(value, str) else value
    get_solver(value)
    return value


def _no_sde(name: str, value: Any) -> bool:
    if _one_of(True, False, None)(name, value):
        raise ValueError(
            "use_sde=True is not supported: gSDE's noise is correlated in time and its features are detached, so the "
            "gradient and Hessian estimators would be wrong. Use use_sde=False."
        )
    return False


def _memory(name: str, value: Any) -> list[float] | bool:
    if isinstance(value, str) or not np.iterable(value):
        try:
            return bool(_one_of(True, False, None)(name, value))
        except ValueError:
            raise ValueError(f"{name} must be True, False or a sequence of decays such as (0, 0.9), not {value!r}") from None
    return [DECAY(f"each decay of {name}", decay) for decay in value] or False


DECAY = Number("a number from 0 to under 1", lambda x: 0 <= x < 1)
POSITIVE = Number("a positive number", lambda x: x > 0)
COUNT = Number("a whole number of at least 1", lambda x: x >= 1, whole=True)
FRACTION = Number("a number from 0 to 1", lambda x: 0 <= x <= 1)
FLAG = _one_of(True, False)
SCHEDULES = {
    "learning_rate": replace(POSITIVE, schedule=True),
    "alpha": replace(POSITIVE, schedule=True),
    "target_kl": replace(POSITIVE, optional=True, auto=True, schedule=True),
    "noise": replace(POSITIVE, auto=True, schedule=True),
    "ent_coef": Number("a number of at least 0", lambda x: x >= 0, schedule=True),
    **dict.fromkeys(["n_steps", "n_episodes", "n_hessian_episodes"], replace(COUNT, optional=True, schedule=True)),
}
PARSERS: dict[str, Callable[[str, Any], Any]] = {
    **SCHEDULES,
    "epsilon": replace(POSITIVE, optional=True),
    **dict.fromkeys(
        ["max_episode_steps", "max_products", "stats_window_size", "max_replay_bytes", "max_rollout_bytes"], COUNT
    ),
    **dict.fromkeys(["n_critic_updates", "batch_size"], replace(COUNT, auto=True)),
    "gae_lambda": replace(FRACTION, auto=True, optional=True),
    "hessian_trace": replace(FRACTION, optional=True),
    **dict.fromkeys(["use_critic", "normalize_observations", "scale_actions", "act_in_workers"], FLAG),
    "discount_from_start": _one_of(True, False, None),
    **dict.fromkeys(["adaptive_kl", "shrink_hessian", "hindsight"], _one_of(True, False, "auto")),
    "critic": _one_of("auto", *(name for name in CRITICS if name != "monte_carlo")),
    "gamma": replace(FRACTION, auto=True),
    **dict.fromkeys(["momentum", "averaging"], replace(DECAY, auto=True)),
    "normalize_advantage": _one_of(True, False, "episode", None),
    "hessian": _one_of("causal", "paper", None),
    "norm": _one_of(*NORMS),
    "solver": _solver,
    "use_sde": _no_sde,
    "memory": _memory,
}
PEER_ARGUMENTS = {
    **dict.fromkeys(["clip_range", "max_grad_norm", "line_search_max_iter", "line_search_shrinking_factor"], "target_kl"),
    **dict.fromkeys(["clip_range_vf", "vf_coef"], "learning_rate"),
    **dict.fromkeys(["cg_max_steps", "cg_damping"], "solver"),
    "n_epochs": "n_critic_updates",
    "sub_sampling_factor": "n_hessian_episodes",
    **dict.fromkeys(["buffer_size", "optimize_memory_usage"], "max_replay_bytes"),
    **dict.fromkeys(["replay_buffer_class", "replay_buffer_kwargs", "n_sampled_goal", "goal_selection_strategy"], "hindsight"),
    "gradient_steps": "n_critic_updates",
    "train_freq": "n_steps",
    "learning_starts": "target_kl",
    **dict.fromkeys(["tau", "target_update_interval", "policy_delay"], "averaging"),
    **dict.fromkeys(["action_noise", "target_entropy"], "noise"),
    **dict.fromkeys(["exploration_fraction", "exploration_initial_eps", "exploration_final_eps"], "ent_coef"),
}


def parse(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The checked values of those ``settings`` that have a rule."""
    return {name: PARSERS[name](name, value) for name, value in settings.items() if name in PARSERS}


def argument_names(algorithm: type) -> list[str]:
    """The constructor's arguments, those that it passes on as ``**kwargs`` included."""
    names: list[str] = []
    for cls in algorithm.__mro__:
        if "__init__" in vars(cls):
            parameters = list(inspect.signature(vars(cls)["__init__"]).parameters.values())[1:]
            names += [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
            if any(p.name == "unknown" for p in parameters):  # this constructor refuses all other names
                break
    return names


def check_names(owner: str, names: Iterable[str], valid: list[str]) -> None:
    for name in names:
        if name in valid:
            continue
        if name in PEER_ARGUMENTS:
            nearest = f" The nearest setting here is {PEER_ARGUMENTS[name]!r}." * (PEER_ARGUMENTS[name] in valid)
            nearest += " It does HerReplayBuffer's work, and is on by itself." * ("hindsight" in nearest)
            raise TypeError(f"{owner} has no argument {name!r}, which belongs to PPO, TRPO, SAC or DQN. Remove it.{nearest}")
        matches = difflib.get_close_matches(name.lower(), valid, n=1)
        hint = f"Did you mean {matches[0]!r}?" if matches else f"It takes: {', '.join(sorted(set(valid)))}."
        raise TypeError(f"{owner} has no argument {name!r}. {hint}")
