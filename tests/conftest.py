import gc
import os

import numpy as np
import pytest
import torch as th
from hypothesis import settings
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_crpn import ACRPN, CRPN, REINFORCE

th.set_num_threads(1)
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MPLBACKEND="Agg", SDL_VIDEODRIVER="dummy")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--seed-shift", type=int, default=0, help="added to the seed of each model in the tests of learning")


def pytest_collection_finish():
    gc.freeze()  # or each full collection spends half a second on the libraries' own objects


@pytest.fixture(autouse=True)
def seeded(request, monkeypatch):
    """A seed gives another run on another processor, so a test of learning must pass whatever the shift."""
    shift = request.config.getoption("--seed-shift") if request.node.get_closest_marker("learning") else 0
    np.random.seed(shift)
    th.manual_seed(shift)
    if shift:
        own = BaseAlgorithm.set_random_seed
        monkeypatch.setattr(
            BaseAlgorithm, "set_random_seed", lambda self, seed=None: own(self, seed if seed is None else seed + shift)
        )


@pytest.fixture
def few_states(monkeypatch):
    """For tests with many updates or Hessian products, each of which passes over the critic's sample of states."""
    monkeypatch.setattr("sb3_crpn.critics.sampling.N_STATES", 128)


@pytest.fixture(params=[CRPN, ACRPN, REINFORCE])
def algorithm(request):
    return request.param
