"""Which critic a model gets, and what its "auto" settings then stand for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.critics import action_value
from sb3_crpn.critics.base import Critic
from sb3_crpn.critics.monte_carlo import MonteCarloCritic
from sb3_crpn.critics.value import ValueCritic
from sb3_crpn.estimators import pathwise, score
from sb3_crpn.estimators.base import Estimator
from sb3_crpn.parts import Recipe
from sb3_crpn.policies.shapes import has_frames
from sb3_crpn.replay import goals


class Method(NamedTuple):
    critic: type[Critic]
    estimator: Estimator


CRITICS: dict[str, Method] = {
    "monte_carlo": Method(MonteCarloCritic, score.estimate),
    "value": Method(ValueCritic, score.estimate),
    "action_value": Method(action_value.ActionValueCritic, pathwise.estimate),
}
#: Arguments for which None, not "auto", asks for the default
_NONE_FOR_DEFAULT = ("gae_lambda", "normalize_advantage", "hessian_trace", "discount_from_start")


def episode_return_settings(settings: Mapping[str, Any]) -> list[str]:
    """The names of those settings that only the episode-return estimators can honour."""
    names = ["n_episodes", "n_hessian_episodes", "hessian_trace", "discount_from_start"]
    values: dict[str, list[Any]] = dict(hessian=["paper"], use_critic=[False], normalize_advantage=[False, "episode"])
    return [name for name in names if settings.get(name) is not None] + [
        name for name in values if settings.get(name) in values[name]
    ]


def _is_left_open(name: str, value: Any) -> bool:
    return value == "auto" if isinstance(value, str) else value is None and name in _NONE_FOR_DEFAULT


def choose_critic(settings: Mapping[str, Any], policy: ActorCriticPolicy) -> tuple[str, str | None]:
    """A key of ``CRITICS`` and, where "auto" could not take the action-value critic, why."""
    wanted, otherwise = settings["critic"], "value" if settings["use_critic"] else "monte_carlo"
    if wanted not in ("auto", "action_value"):
        return otherwise if wanted == "value" else wanted, None
    conflicts = episode_return_settings(settings)
    named = " and ".join(f"{name}={settings[name]!r}" for name in conflicts)
    reason = f"only the episode-return estimators take {named}" if conflicts else action_value.obstacle(policy)
    needs_replay = settings["hindsight"] and goals.serves(settings["env"], policy.observation_space)
    if not reason and wanted == "auto" and has_frames(policy.observation_space) and not needs_replay:
        reason = "the observations hold large images"
    if reason and wanted == "action_value":
        remedy = "Leave that out, or pass" if conflicts else "Pass"
        raise ValueError(f'critic="action_value" cannot be used, since {reason}. {remedy} critic="value".')
    return otherwise if reason else "action_value", reason


def resolve(settings: dict[str, Any], policy: ActorCriticPolicy) -> Recipe:
    """``settings`` are a model's attributes."""
    critic, reason = choose_critic(settings, policy)
    if settings["verbose"] >= 1:
        print(f"Using the {critic.replace('_', '-')} critic" + (f", since {reason}" if reason else ""))
    return CRITICS[critic].critic.recipe(policy, settings)


def left_open(recipe: Recipe, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those settings that are at the recipe's defaults, as they are written to ask for a default."""
    names = [name for name, value in recipe.defaults.items() if settings[name] == value]
    return {name: None if name in _NONE_FOR_DEFAULT else "auto" for name in names}


def filled(recipe: Recipe, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The values of those settings that were left open."""
    return {name: value for name, value in recipe.defaults.items() if _is_left_open(name, settings[name])}


def contradictions(recipe: Recipe, settings: Mapping[str, Any]) -> list[str]:
    """The names of those settings that call for another critic than the recipe's."""
    expected = dict(critic=recipe.critic.replace("monte_carlo", "value"), use_critic=recipe.critic != "monte_carlo")
    names = [name for name, value in expected.items() if settings.get(name, value) != value]
    return sorted({*names, *(episode_return_settings(settings) if recipe.critic == "action_value" else ())})
