"""RL Baselines3 Zoo, with our algorithms added."""

from importlib import import_module

from sb3_crpn import ACRPN, CRPN, REINFORCE
from sb3_crpn.algorithms.base import PolicyGradient

__all__ = ["register"]

ALGORITHMS: dict[str, type[PolicyGradient]] = {"crpn": CRPN, "acrpn": ACRPN, "reinforce": REINFORCE}


def register() -> None:
    """
    Add ``crpn``, ``acrpn`` and ``reinforce`` to the Zoo, with their default hyperparameters and search spaces,
    and the choices ``--sampler cubic`` and ``--vec-env ray``. Call it before importing ``ExperimentManager`` yourself.
    """
    try:
        train = import_module("rl_zoo3.train")
    except ImportError as error:
        raise ImportError(f'The Zoo is missing ({error}). In a clone of sb3-crpn, run: pip install ".[zoo]"') from error
    from rl_zoo3 import ALGOS, exp_manager, hyperparams_opt, utils

    from sb3_crpn.zoo import manager, search_spaces

    ALGOS.update(ALGORITHMS)
    hyperparams_opt.HYPERPARAMS_SAMPLER.update(search_spaces.SAMPLERS)
    hyperparams_opt.HYPERPARAMS_CONVERTER.update(dict.fromkeys(ALGORITHMS, search_spaces.convert))
    for module in (utils, import_module("rl_zoo3"), import_module("rl_zoo3.enjoy")):
        vars(module).update(create_test_env=manager.create_masking_test_env)
    vars(exp_manager).update(ExperimentManager=manager.Manager)
    vars(train).update(ExperimentManager=manager.Manager, argparse=manager.argparse_with_our_choices)
