"""Cubic-regularized hyperparameter search for Optuna (Shen et al., NeurIPS 2023)."""

try:
    import optuna  # noqa: F401
except ImportError as error:
    raise ImportError('sb3_crpn.tuning needs Optuna. In a clone of sb3-crpn, run: pip install ".[tune]"') from error

from sb3_crpn.tuning.sampler import CubicSampler
from sb3_crpn.tuning.spaces import suggest_simplex

__all__ = ["CubicSampler", "suggest_simplex"]
