"""The names that SB3's rollout loop shows to callbacks but ours does not compute on every step."""

from typing import Any

import torch as th

from sb3_crpn.policies.actor import uncompiled
from sb3_crpn.rollouts.batch import map_obs, to_tensor

_LAZY = ("obs_tensor", "values", "log_probs")


class CallbackLocals(dict[str, Any]):
    """A callback's ``locals``, which works out ``obs_tensor``, ``values`` and ``log_probs`` when they are asked for."""

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or (key in _LAZY and super().__contains__("actions"))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    @th.no_grad()
    def __missing__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        policy, step = uncompiled(self["self"].policy), self["step"]
        if key == "log_probs":
            return to_tensor(step.action_log_probs, policy.device)
        # As in SB3, the values at the end of a rollout are those of the next observations, and the rest is the last step's
        at_the_end = key == "values" and self["self"]._last_obs is step.new_obs
        obs = map_obs(lambda x: to_tensor(x, policy.device), step.next_obs if at_the_end else step.obs)
        return obs if key == "obs_tensor" else policy.predict_values(obs)
