"""From a policy's class, ours or the user's, to a policy with scaling and, if asked for, memory."""

import inspect
from functools import partial
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_crpn.policies.boards import extractor_for
from sb3_crpn.policies.distributions import MixedDistribution
from sb3_crpn.policies.memory import Memory, with_memory
from sb3_crpn.policies.scaling import scaling_of
from sb3_crpn.policies.shapes import Mixed, countable, flat_size
from sb3_crpn.policies.standalone import save_standalone
from sb3_crpn.policies.structure import packed_space

PEER_ARGUMENTS = {
    **dict.fromkeys(
        ["lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm", "lstm_kwargs"],
        "RecurrentPPO. Remove it, and for a policy with memory, pass memory=True.",
    ),
    **dict.fromkeys(
        ["n_critics", "n_quantiles", "clip_mean"],
        "SAC, TD3, TQC or QR-DQN. Remove it. There is one critic, which net_arch=dict(pi=..., qf=...) sizes.",
    ),
}


def net_arch_in(policy_kwargs: dict[str, Any]) -> Any:
    """SB3 also takes a dictionary in a list."""
    net_arch = policy_kwargs.get("net_arch")
    return net_arch[0] if isinstance(net_arch, list) and net_arch and isinstance(net_arch[0], dict) else net_arch


def build_policy(
    policy_class: Any,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    lr_schedule: Schedule,
    policy_kwargs: dict[str, Any],
    memory: Any,
) -> ActorCriticPolicy:
    policy_kwargs = extractor_for(policy_class, observation_space) | policy_kwargs
    observation_space, action_space = (
        countable(each, flat_size(each)) for each in (observation_space, packed_space(action_space))
    )
    if memory:
        observation_space, policy_kwargs = Memory(observation_space, action_space, memory), with_memory(policy_kwargs)
    if isinstance(net_arch := net_arch_in(policy_kwargs), dict):
        if unknown := net_arch.keys() - {"pi", "vf", "qf"}:
            raise ValueError(
                f"net_arch has the keys {sorted(unknown)}. It takes 'pi' for the policy, and 'qf' or 'vf' for the critic."
            )
        if "qf" in net_arch:
            policy_kwargs = policy_kwargs | dict(net_arch=dict(vf=net_arch["qf"]) | net_arch)
    elif net_arch and any(isinstance(width, dict) for width in net_arch):
        raise ValueError(f"net_arch={net_arch} has shared layers, which SB3 no longer builds. Write dict(pi=..., vf=...).")
    if "use_sde" in inspect.signature(policy_class).parameters:  # sb3-contrib's maskable policies have none
        policy_kwargs = dict(use_sde=False) | policy_kwargs
    try:
        policy = policy_class(observation_space, action_space, lr_schedule, **policy_kwargs)
    except TypeError as error:
        for name, advice in PEER_ARGUMENTS.items():
            if f"unexpected keyword argument {name!r}" in str(error):
                raise TypeError(f"policy_kwargs has {name!r}, which belongs to {advice}") from error
        raise
    if hasattr(policy, "lstm_actor"):
        raise ValueError(
            f"{type(policy).__name__} is RecurrentPPO's. For a policy with memory, use MlpPolicy and memory=True."
        )
    if isinstance(action_space, Mixed) and not isinstance(policy.action_dist, MixedDistribution):
        raise ValueError(
            f"{type(policy).__name__} cannot give both amounts and choices. Derive it from sb3_crpn.policies.MlpPolicy, "
            "CnnPolicy or MultiInputPolicy, in place of SB3's class."
        )
    if not hasattr(policy, "unit_scaling"):
        scaling_of(policy)
        policy.save = partial(save_standalone, policy)
    return policy
