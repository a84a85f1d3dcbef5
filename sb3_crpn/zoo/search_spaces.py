"""What ``--optimize`` searches. Stored studies hold these parameter names, so they must keep their meanings."""

from typing import Any

from optuna import Trial


def critic_of(sampled_params: dict[str, Any]) -> str | None:
    """The one in whose search space a trial was drawn."""
    if "n_critic_updates_pow" in sampled_params:
        return "action_value"
    return "value" if "one_minus_gae_lambda" in sampled_params else None


def convert(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """A trial's parameters as constructor arguments. The search is over ``n_steps``, so it overrides ``n_episodes``."""
    arguments: dict[str, Any] = {"n_episodes": None}
    if critic := critic_of(sampled_params):
        arguments |= dict(critic=critic, n_hessian_episodes=None)
    for name, value in sampled_params.items():
        if name.startswith("one_minus_"):
            arguments[name.removeprefix("one_minus_")] = 1 - value
        elif name.endswith("_pow"):
            arguments[name.removesuffix("_pow")] = 2**value
        else:
            arguments[name] = value
    return arguments


def _suggest_shared(trial: Trial, n_envs: int, smallest: int = 8, largest: int = 13) -> None:
    shift = n_envs.bit_length() - 1  # batches of about 2^smallest to 2^largest steps in all
    trial.suggest_int("n_steps_pow", max(smallest - shift, 3), max(largest - shift, 5))
    trial.suggest_float("one_minus_gamma", 1e-3, 0.05, log=True)


def sample_crpn(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    """The manager notes on each trial which critic the task gets."""
    if trial.user_attrs.get("critic") == "action_value":
        _suggest_shared(trial, n_envs, smallest=8, largest=11)
        trial.suggest_float("alpha", 1, 30, log=True)
        trial.suggest_float("target_kl", 0.1, 3, log=True)
        trial.suggest_float("learning_rate", 5e-4, 1e-2, log=True)
        trial.suggest_int("n_critic_updates_pow", 4, 6)
    else:
        _suggest_shared(trial, n_envs)
        trial.suggest_float("one_minus_gae_lambda", 0.01, 0.3, log=True)
        trial.suggest_float("alpha", 1, 100, log=True)
        trial.suggest_float("target_kl", 0.005, 0.2, log=True)
        trial.suggest_float("momentum", 0, 0.8)
        trial.suggest_float("learning_rate", 3e-4, 1e-2, log=True)
    return convert(trial.params)


def sample_acrpn(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    trial.suggest_int("max_products", 1, 10)
    return sample_crpn(trial, n_actions, n_envs, additional_args)


def sample_reinforce(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    _suggest_shared(trial, n_envs)
    trial.suggest_float("learning_rate", 1e-3, 1, log=True)
    return convert(trial.params)


SAMPLERS = {"crpn": sample_crpn, "acrpn": sample_acrpn, "reinforce": sample_reinforce}
