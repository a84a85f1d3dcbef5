"""Moving the policy's units. That changes what it does, so it is part of the step."""

import math
from typing import Any

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_crpn.actions.noise import noise_floor
from sb3_crpn.parts import Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.layers import only_flattens, plain_class
from sb3_crpn.policies.moments import Narrowing
from sb3_crpn.policies.scaling import is_untrained, scaling_of
from sb3_crpn.policies.shapes import flat_size
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.steps.divergence import KLMeter

UNITS_KL = 0.01  # the limit on a move of the statistics where the step has none
MAX_TRIES = 6


class Move:
    """
    One update's change to the policy: the step, and then as much of the statistics' move as the same KL limit allows.
    Large inputs may saturate an untrained policy, so that takes the first statistics whole, before the step.

    :ivar meter: Measures from where the step starts
    """

    def __init__(self, actor: Actor, steps: Batch, settings: Settings):
        self.actor, self.steps, standardizers = actor, steps, scaling_of(actor.policy).observations
        self._follows = settings.normalize_observations and len(standardizers) > 0
        self._narrowed: tuple[nn.Linear, Narrowing] | None = None
        if self._follows and _observe(actor.policy, steps) and is_untrained(actor.policy, "action_net"):
            for standardizer in standardizers.by_key().values():
                standardizer.move(standardizer.units(), share=1.0)
        self.meter = KLMeter(actor, steps)

    def carried(self, theta: th.Tensor) -> th.Tensor:
        """Other values of the actor's parameters, changed with the units as its own have been."""
        theta = theta.clone()
        if self._narrowed is not None:
            layer, narrowing = self._narrowed
            pieces: dict[Any, th.Tensor] = dict(zip(self.actor.parameters, theta.split(self.actor.sizes), strict=True))
            narrowing.absorb(pieces[layer.weight].view_as(layer.weight), pieces[layer.bias])
        return theta

    def _focus(self, recent: Any) -> None:
        """Unless the first layer absorbs it, a move of the units drags the policy along, and can undo the step."""
        standardizers = scaling_of(self.actor.policy).observations
        standardizers.focus(recent)
        if (layer := _first_layer(self.actor)) is not None:
            self._narrowed = layer, standardizers.narrow(self.actor.policy.observation_space)
            self._narrowed[1].absorb(layer.weight.data, layer.bias.data)

    def take(self, step: th.Tensor, kl: float, limit: float, recent: Any = None) -> float:
        """Apply ``step``, which alone would give the divergence ``kl``. The result is the divergence of the whole update."""
        floor = noise_floor(self.actor.policy) if limit < math.inf else None
        self.actor.move(step)
        if floor is not None and (self.actor.policy.log_std < floor).any():
            self.actor.policy.log_std.data.clamp_(min=floor)
            kl = self.meter.so_far()
        if not self._follows:
            return kl
        if recent is not None:
            self._focus(recent)
        if limit < math.inf:
            return _follow(self.actor.policy, self.meter, kl, limit)
        _follow(self.actor.policy, KLMeter(self.actor, self.steps), 0.0, UNITS_KL)
        return self.meter.so_far()


def _is_stock(policy: ActorCriticPolicy) -> bool:
    return only_flattens(policy.pi_features_extractor) and type(policy.mlp_extractor) is MlpExtractor


def _first_layer(actor: Actor) -> nn.Linear | None:
    """The one that reads the flat observation, if that is known, and if it has a bias and is trained."""
    policy = actor.policy
    if not _is_stock(policy) or policy.features_dim != flat_size(policy.observation_space):
        return None
    layer: Any = [*policy.mlp_extractor.policy_net, policy.action_net][0]
    return layer if plain_class(layer) is nn.Linear and {layer.weight, layer.bias} <= set(actor.parameters) else None


def _observe(policy: ActorCriticPolicy, steps: Batch) -> bool:
    """Merge observations into the statistics, which leaves the policy as it is. True if they are the first."""
    standardizers = scaling_of(policy).observations
    first = not all(each.count for each in standardizers)
    standardizers.observe(steps.obs, keep_whole=not _is_stock(policy))  # to a network of the user's, whole numbers may be ids
    return first


def _follow(policy: ActorCriticPolicy, meter: KLMeter, spent: float, limit: float) -> float:
    """
    Move the units in force to the statistics, or as far as ``limit`` allows. An untrained policy
    hardly depends on its input, so it takes the whole move at once; a cloned one takes many updates over it.

    :param spent: The meter's reading before the move. The result is its reading after.
    """
    standardizers = scaling_of(policy).observations.by_key().values()
    starts, share = [standardizer.units() for standardizer in standardizers], 1.0
    for _ in range(MAX_TRIES):
        for standardizer, start in zip(standardizers, starts, strict=True):
            standardizer.move(start, share)
        if (kl := meter.so_far()) < limit:
            return kl
        share *= min(max(0.8 * math.sqrt((limit - spent) / (kl - spent)), 0.1), 0.7)
    for standardizer, start in zip(standardizers, starts, strict=True):
        standardizer.restore(start)
    return spent
