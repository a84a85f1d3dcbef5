"""Training on an accelerator, with no need of one."""

import optuna
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_crpn import CRPN, evaluate_stationarity, solve_cubic
from sb3_crpn.tuning import CubicSampler
from tests.devices import DEVICE, PretendDevice
from tests.helpers import Masked, Toy

pytestmark = pytest.mark.usefixtures("few_states")


def test_a_planted_fault_is_seen():
    with PretendDevice() as device:
        model = CRPN("MlpPolicy", Toy(), device=DEVICE)
        model.policy.unit_scaling.action_radius = th.ones(2)
        model.policy.get_distribution(th.zeros(1, 4, device=DEVICE))
    assert any("mixed" in fault and "scaling.py" in fault for fault in device.faults)


@pytest.mark.parametrize("as_default", [False, True])
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (Toy, dict(memory=True)),
        (lambda: Masked(spaces.MultiDiscrete([2, 3])), {}),
        (lambda: Toy(spaces.Discrete(3), spaces.MultiBinary(2)), {}),
        (Toy, dict(critic="value", solver="dense")),
        (Toy, CRPN.PAPER_KWARGS | dict(n_episodes=2, n_steps=None)),
    ],
    ids=["box", "masks", "table", "value", "paper"],
)
def test_training_keeps_to_the_models_device(make, settings, as_default):
    small = dict(n_steps=8, n_critic_updates=1, batch_size=32, policy_kwargs=dict(net_arch=[2]), seed=0)
    with PretendDevice(as_default) as device:
        env = make_vec_env(make)
        model = CRPN("MlpPolicy", VecNormalize(env) if "memory" in settings else env, device=DEVICE, **small | settings)
        assert model.learn(16)._n_updates and model.policy.device == DEVICE
        if "critic" in settings:
            evaluate_stationarity(model, env, 2)
    assert not device.faults


def test_the_solvers_and_the_sampler_ignore_the_default_device():
    gradient, hessian = th.tensor([1.0, 0.0]), th.tensor([[1.0, 0.0], [0.0, -1.0]])
    with th.device("meta"):  # on which nothing can be computed
        for solver in ("dense", "lanczos", "newton_cg", "gradient_descent", "cauchy"):
            assert solve_cubic(gradient, hessian.matmul, 1.0, solver).model_value < 0
        study = optuna.create_study(sampler=CubicSampler(seed=0, critic=None))
        study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 25)
    assert len(study.trials) == 25
