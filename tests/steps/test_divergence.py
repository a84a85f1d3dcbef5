import copy
import itertools

import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn import CRPN
from sb3_crpn.steps.divergence import KLMeter
from tests.helpers import Toy, collect, steps_of


def enumerated_kl(old, new, obs, all_actions):
    total = 0.0
    for action in all_actions:
        actions = th.tensor(action).expand(len(obs), -1).squeeze(1).float()
        before, after = (policy.evaluate_actions(obs, actions)[1].detach().double() for policy in (old, new))
        total += float((before.exp() * (before - after)).mean())
    return total


@pytest.mark.parametrize(("space", "sizes"), [(spaces.MultiBinary(3), [2, 2, 2]), (spaces.MultiDiscrete([2, 3]), [2, 3])])
def test_the_divergence_is_the_sum_over_all_actions(space, sizes):
    model = CRPN("MlpPolicy", Toy(action_space=space), n_steps=16, device="cpu")
    steps = collect(model).steps
    actor = model._find_actor(steps)
    actor.move(0.2 * th.randn_like(actor.vector()))
    old, step = copy.deepcopy(model.policy.state_dict()), 0.2 * th.randn_like(actor.vector())
    measured, reference = KLMeter(actor, steps).after(step), CRPN("MlpPolicy", model.env, device="cpu").policy
    reference.load_state_dict(old)
    actor.move(step)
    exact = enumerated_kl(reference, model.policy, steps.obs, itertools.product(*map(range, sizes)))
    assert measured == pytest.approx(exact, rel=1e-4)


@pytest.mark.parametrize("leaves_another", [False, True])
def test_target_kl_holds_for_a_policy_that_builds_its_own_distribution(leaves_another):
    class Own(ActorCriticPolicy):
        def evaluate_actions(self, obs, actions):
            if leaves_another:
                self.get_distribution(obs)
            logits = 5 * self.action_net(self.mlp_extractor.forward_actor(self.extract_features(obs)))
            own = th.distributions.Categorical(logits=logits)
            return self.predict_values(obs), own.log_prob(actions), own.entropy()

    old, model = (CRPN(Own, "CartPole-v1", n_steps=512, alpha=0.01, target_kl=0.01, seed=0, device="cpu") for _ in range(2))
    assert model.critic == "value"  # the other needs the whole distribution
    assert 0.003 < enumerated_kl(old.policy, model.learn(512).policy, steps_of(model).obs, [[0], [1]]) < 0.013
