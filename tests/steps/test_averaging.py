"""The policy as a moving average of the steps' results."""

import numpy as np
import pytest
import torch as th

from sb3_crpn import ACRPN, CRPN
from sb3_crpn.steps.units import Move
from tests.helpers import Hook, Toy, actor_of, actor_vector, steps_of

SMALL = dict(n_steps=16, n_critic_updates=1, hessian=None, normalize_observations=False, seed=0)


def test_each_step_starts_from_the_last_result_and_the_policy_is_their_average(monkeypatch):
    model = CRPN("LinearPolicy", Toy(), averaging=0.5, target_kl=None, noise=0.1, **SMALL)
    take, starts, results = Move.take, [], []

    def watched(*args):
        starts.append(actor_vector(model))
        kl = take(*args)
        results.append(actor_vector(model))
        return kl

    monkeypatch.setattr(Move, "take", watched)
    model.learn(16 * 16)
    average = results[0]
    for count, result in enumerate(results, start=1):
        average = average.lerp(result, min(max(0.5, (6 / count) ** 0.8), 1))
    assert th.allclose(th.stack(starts[1:]), th.stack(results[:-1]), atol=1e-6)
    assert th.allclose(actor_vector(model), average, atol=1e-6) and not th.allclose(average, results[-1], atol=1e-3)


@pytest.mark.parametrize("activation", [th.nn.Tanh, th.nn.ELU], ids=["numpy", "torch"])
def test_the_last_result_plays_while_callbacks_see_the_average(activation):
    policy_kwargs = dict(net_arch=[2], activation_fn=activation, log_std_init=-6.0)
    model, seen = CRPN("MlpPolicy", Toy(), policy_kwargs=policy_kwargs, **SMALL).learn(16 * 8), []
    average, actor = actor_vector(model), actor_of(model)
    lead = model._parts.averaging.lead = th.full_like(average, 0.2)
    told = []
    hook = Hook(lambda callback: (seen.append(actor_vector(model)), told.append(callback.locals["log_probs"])))
    model.train = lambda: None
    model.learn(16, hook, log_interval=None, reset_num_timesteps=False)
    steps = steps_of(model)
    assert all(th.equal(each, average) for each in seen) and actor.log_prob(steps.obs, steps.actions).mean() < -100
    with actor.moved(lead):
        log_probs = actor.log_prob(steps.obs, steps.actions)
    assert log_probs.min() > 0 and th.allclose(log_probs, th.tensor(model.rollout_buffer.log_probs[:, 0]), atol=1e-4)
    assert np.array_equal(th.cat(told), model.rollout_buffer.log_probs[:, 0])


def test_the_lead_is_saved_and_a_test_of_stationarity_has_none(tmp_path):
    def lead(model):
        return model.get_parameters()["_parts"]["averaging"]["lead"]

    model = CRPN("LinearPolicy", Toy(), **SMALL).learn(16 * 8)
    model.save(tmp_path / "model")
    assert lead(model).any() and th.equal(lead(CRPN.load(tmp_path / "model")), lead(model))
    assert lead(ACRPN("LinearPolicy", Toy(), epsilon=1e-9, **SMALL | dict(hessian="causal")).learn(16 * 8)) is None


@pytest.mark.parametrize("activation", [th.nn.Tanh, th.nn.ELU], ids=["numpy", "torch"])
@pytest.mark.parametrize("averaging", [0, 0.9])
@pytest.mark.parametrize("when", [0, 5], ids=["before", "in mid-rollout"])
def test_weights_that_the_user_sets_are_those_that_play(activation, averaging, when, few_states):
    def make(**more):
        return CRPN("MlpPolicy", Toy(), averaging=averaging, policy_kwargs=dict(activation_fn=activation, **more), **SMALL)

    def edit(callback):
        if callback.n_calls == when:
            for parameter, value in zip(model.policy.parameters(), donor.policy.parameters(), strict=True):
                parameter.data = value.data.clone()

    model, donor, hook = make().learn(16 * 12), make(log_std_init=-9.0), Hook(edit)
    edit(hook)
    model.collect_rollouts(model.env, model._init_callback(hook), model.rollout_buffer, 16)
    steps = steps_of(model)
    gaps = np.abs(steps.actions.numpy() - donor.predict(steps.obs.numpy(), deterministic=True)[0]).max(1)
    assert gaps[when:].max() < 1e-3 < gaps[:when].min(initial=1)
