"""``policy.save`` for a class that is the user's, whose ``load`` builds a policy with no scaling."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_crpn.policies.layers import Rescaled, Standardized, last_linear, put_in_units
from sb3_crpn.policies.moments import Standardizers
from sb3_crpn.policies.scaling import scaling_of


class StandardizedExtractor:
    """A ``features_extractor_class`` that builds another, with observation scaling of its own. Saved files name it."""

    def __new__(cls, space: spaces.Space, extractor_class: type[nn.Module], extractor_kwargs: dict[str, Any]) -> Any:
        extractor = extractor_class(space, **extractor_kwargs)
        put_in_units(extractor, Standardized, standardizers := Standardizers(space))
        extractor._modules["standardizers"] = standardizers
        return extractor


def save_standalone(policy: ActorCriticPolicy, path: str) -> None:
    """The heads absorb their scaling, and the features extractor takes the observations' along."""
    data, scaling = policy._get_constructor_parameters(), scaling_of(policy)
    state = {key: value for key, value in policy.state_dict().items() if not key.startswith("unit_scaling.")}
    names = {module: name for name, module in policy.named_modules()}
    for head in (policy.action_net, policy.value_net):
        if not isinstance(head, Rescaled):
            continue
        if (layer := last_linear(head)) is None or "features_extractor_class" not in data:
            raise ValueError(
                f"{type(policy).__name__} can be saved alone only if its heads end in an nn.Linear with a bias, and its "
                "constructor takes features_extractor_class. Subclass sb3_crpn.policies.MlpPolicy, or use model.save()."
            )
        factor = scaling.values.std if head is policy.value_net else scaling.action_radius[:, None]
        state[f"{names[layer]}.weight"] = layer.weight.detach() * factor
        state[f"{names[layer]}.bias"] = head.change_units(layer.bias.detach())
    inner = dict(extractor_class=data["features_extractor_class"], extractor_kwargs=data.get("features_extractor_kwargs", {}))
    data |= dict(features_extractor_class=StandardizedExtractor, features_extractor_kwargs=inner)
    for name in ("features_extractor", "pi_features_extractor", "vf_features_extractor"):
        state |= scaling.observations.state_dict(prefix=f"{name}.standardizers.")
    th.save({"state_dict": state, "data": data}, path)
