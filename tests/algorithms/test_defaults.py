"""Which critic a model gets."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_crpn import ACRPN, CRPN
from sb3_crpn.critics import targets
from tests.helpers import ROOT, Toy

IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
EPISODE_RETURNS = [
    dict(n_episodes=2),
    dict(normalize_advantage=False),
    dict(normalize_advantage="episode"),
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
        ("CnnPolicy", Toy(spaces.Box(0, 255, (5, 5, 3), np.uint8)), "action-value"),
        ("MlpPolicy", Toy(action_space=spaces.Discrete(2)), "action-value"),
        ("MlpPolicy", Toy(action_space=spaces.Box(-1e30, 1e30, (1,))), "value"),
    ],
)
def test_auto_follows_the_spaces_and_says_so(policy, env, critic, capsys):
    model = CRPN(policy, env, n_steps=16, verbose=1).learn(32)
    assert f"Using the {critic} critic" in capsys.readouterr().out and model.critic == critic.replace("-", "_")
    if critic == "value" and policy == "MlpPolicy":
        with pytest.raises(ValueError, match=r'since the actions.*critic="value"'):
            CRPN(policy, env, critic="action_value")


@pytest.mark.parametrize("algorithm", [CRPN, ACRPN])
@pytest.mark.parametrize("setting", EPISODE_RETURNS, ids=str)
def test_an_argument_of_the_episode_return_estimators_keeps_them(algorithm, setting, tmp_path):
    algorithm("MlpPolicy", Toy(), n_steps=None).save(tmp_path / "auto")
    for model in (algorithm("MlpPolicy", Toy(), **setting), algorithm.load(tmp_path / "auto", **setting)):
        assert (model.critic, model.target_kl, model.momentum, model.n_critic_updates) == ("value", 0.04, 0.4, 10)
        assert model.n_steps == (None if "n_episodes" in setting else 1024) and not model.replay_buffer
    with pytest.raises(ValueError, match=next(iter(setting))):
        algorithm("MlpPolicy", Toy(), critic="action_value", **setting)


@pytest.mark.parametrize("gae_lambda", [0, 0.5, 1])
def test_ppos_usual_arguments_keep_the_critic_and_lambda_is_that_of_its_returns(gae_lambda, monkeypatch):
    lambdas, real = set(), targets.lambda_returns
    monkeypatch.setattr(targets, "lambda_returns", lambda *args: lambdas.add(args[3].max()) or real(*args))
    model = CRPN("MlpPolicy", Toy(), n_steps=32, gae_lambda=gae_lambda, normalize_advantage=True, gamma=1).learn(32)
    assert model.critic == "action_value" and lambdas == {gae_lambda}


def test_a_saved_model_keeps_its_critic_and_its_settings(tmp_path):
    for settings, critic in [({}, "action_value"), (dict(hessian_trace=1), "value"), (dict(critic="value"), "value")]:
        model = CRPN("MlpPolicy", Toy(), **settings)
        model.momentum = 0.25
        model.save(tmp_path / "model")
        loaded = CRPN.load(tmp_path / "model")
        assert (loaded.critic, loaded.momentum, loaded.target_kl) == (critic, 0.25, model.target_kl)


def test_another_critic_at_load_brings_its_defaults_but_not_over_what_was_chosen(tmp_path):
    model = CRPN("MlpPolicy", Toy(), batch_size=256)
    model.momentum = 0.25
    model.save(tmp_path / "model")
    loaded = CRPN.load(tmp_path / "model", critic="value")
    assert (loaded.target_kl, loaded.n_steps, loaded.batch_size, loaded.momentum) == (0.04, 1024, 256, 0.25)
    loaded.save(tmp_path / "model")
    assert CRPN.load(tmp_path / "model", critic="auto").target_kl == model.target_kl


@pytest.mark.parametrize("change", [dict(use_critic=False), dict(critic="value"), dict(n_episodes=2)], ids=str)
def test_switching_the_critic_in_mid_run_is_an_error_that_loses_nothing(change, tmp_path):
    model = CRPN("MlpPolicy", Toy(), n_steps=8).learn(8)
    vars(model).update(change)
    with pytest.raises(ValueError, match=rf"{next(iter(change))}.*CRPN.load"):
        model.learn(8)
    model.save(tmp_path / "model")
    assert CRPN.load(tmp_path / "model", Toy(), n_steps=None, **change).learn(8).target_kl == 0.04


@pytest.mark.parametrize("path", ["format_1/steps/defaults.zip", "format_2/value.zip"])
def test_an_older_model_keeps_the_value_critic_unless_told_otherwise(path):
    assert CRPN.load(ROOT / "tests/data" / path).critic == "value"
    assert CRPN.load(ROOT / "tests/data" / path, critic="action_value").replay_buffer.size() == 0
