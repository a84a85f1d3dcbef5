"""Which critic a model gets."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_crpn import ACRPN, CRPN
from tests.helpers import ROOT, Toy

IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
EPISODE_RETURNS = [
    dict(n_episodes=2),
    dict(gae_lambda="auto"),
    dict(normalize_advantage=True),
    dict(hessian_trace=0.9),
    dict(discount_from_start=False),
    dict(hessian="paper"),
    dict(use_critic=False),
]


@pytest.mark.parametrize(
    ("policy", "env", "critic"),
    [
        ("MlpPolicy", Toy(), "action-value"),
        ("SoftmaxMlpPolicy", Toy(spaces.Discrete(3)), "action-value"),
        ("MultiInputPolicy", Toy(spaces.Dict(a=spaces.Box(0, 1, (2, 2)), b=spaces.MultiDiscrete([2, 3]))), "action-value"),
        ("MultiInputPolicy", Toy(spaces.Dict(a=spaces.Box(0, 1, (2,)), b=IMAGE)), "value"),
        ("MlpPolicy", Toy(action_space=spaces.Discrete(2)), "value"),
        ("MlpPolicy", Toy(action_space=spaces.Box(-1e30, 1e30, (1,))), "value"),
    ],
)
def test_auto_follows_the_spaces_and_says_so(policy, env, critic, capsys):
    model = CRPN(policy, env, n_steps=16, verbose=1).learn(32)
    assert f"Using the {critic} critic" in capsys.readouterr().out and model.critic == critic.replace("-", "_")
    if critic == "value":
        with pytest.raises(ValueError, match=r'since the (actions|observations).*critic="value"'):
            CRPN(policy, env, critic="action_value")


@pytest.mark.parametrize("algorithm", [CRPN, ACRPN])
@pytest.mark.parametrize("setting", EPISODE_RETURNS, ids=str)
def test_an_argument_of_the_episode_return_estimators_keeps_them(algorithm, setting, tmp_path):
    algorithm("MlpPolicy", Toy(), n_steps=None).save(tmp_path / "auto")
    for model in (algorithm("MlpPolicy", Toy(), **setting), algorithm.load(tmp_path / "auto", **setting)):
        assert (model.critic, model.target_kl, model.momentum, model.n_critic_updates) == ("value", 0.04, 0.4, 10)
        assert model.n_steps == (None if "n_episodes" in setting else 1024) and model.replay_buffer is None
    with pytest.raises(ValueError, match=next(iter(setting))):
        algorithm("MlpPolicy", Toy(), critic="action_value", **setting)


def test_a_saved_model_keeps_its_critic_and_its_settings(tmp_path):
    for settings, critic in [({}, "action_value"), (dict(gae_lambda="auto"), "value"), (dict(critic="value"), "value")]:
        model = CRPN("MlpPolicy", Toy(), **settings)
        model.momentum, model.hessian_trace = 0.25, 0.5
        model.save(tmp_path / "model")
        loaded = CRPN.load(tmp_path / "model")
        assert (loaded.critic, loaded.momentum, loaded.target_kl) == (critic, 0.25, model.target_kl)


def test_many_actions_shorten_the_horizon_of_the_action_value_critic_alone(tmp_path):
    few, many = (Toy(action_space=spaces.Box(-1, 1, (size,))) for size in (9, 10))
    for env, settings, gamma in [(few, {}, 0.995), (many, {}, 0.99), (many, dict(critic="value"), 0.995)]:
        model = ACRPN("MlpPolicy", env, **settings)
        assert model.gamma == model.rollout_buffer.gamma == gamma
    for given, gamma in [("auto", 0.995), (0.99, 0.99)]:
        CRPN("MlpPolicy", many, gamma=given).save(tmp_path / "model")
        assert (CRPN.load(tmp_path / "model").gamma, CRPN.load(tmp_path / "model", critic="value").gamma) == (0.99, gamma)


def test_a_format_1_model_keeps_the_value_critic_unless_told_otherwise():
    path = ROOT / "tests/data/format_1/steps/defaults.zip"
    assert CRPN.load(path).critic == "value"
    with pytest.raises(ValueError, match="gae_lambda"):
        CRPN.load(path, critic="action_value")
