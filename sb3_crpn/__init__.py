"""Cubic-regularized policy Newton methods for Stable-Baselines3."""

from sb3_crpn.algorithms.acrpn import ACRPN
from sb3_crpn.algorithms.crpn import CRPN
from sb3_crpn.algorithms.reinforce import REINFORCE
from sb3_crpn.diagnostics import evaluate_stationarity
from sb3_crpn.export import export_onnx
from sb3_crpn.solvers import solve_cubic

__version__ = "0.5.0"
__all__ = ["ACRPN", "CRPN", "REINFORCE", "evaluate_stationarity", "export_onnx", "solve_cubic"]
