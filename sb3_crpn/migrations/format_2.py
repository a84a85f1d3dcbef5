"""Reading what format 2 stored."""

from typing import Any

import torch as th

CRITIC_LAYERS = [128, 128]


def upgrade_attributes(attributes: dict[str, Any]) -> None:
    """``_defaulted`` had, for each setting that was left to us, what was given and what that came to mean."""
    defaults = {name: meant for name, (_, meant) in attributes.pop("_defaulted", {}).items()}
    attributes.pop("_defaults_of", None)
    recipe: dict[str, Any] = dict(critic="value" if attributes.get("use_critic") else "monte_carlo")
    if attributes.get("critic") == "action_value" and attributes["use_critic"] and attributes["n_episodes"] is None:
        # These settings had values, but no effect
        unused = dict(gae_lambda=0.8, normalize_advantage=True, hessian_trace=None, discount_from_start=None)
        attributes.update(unused, hessian=attributes["hessian"] and "causal", n_hessian_episodes=None)
        defaults |= unused
        recipe = dict(critic="action_value", batch_steps=512, min_steps=8)
        recipe |= dict(action_model="gaussian", critic_layers=CRITIC_LAYERS)
    elif "alpha" in attributes:
        attributes["critic"] = "value"
        if attributes["_default_n_steps"] and _has_images(attributes):
            recipe["batch_steps"] = 256
    if "alpha" not in attributes:
        defaults = dict(gamma=0.99)
    attributes["_narrowed"] = attributes["scale_actions"] and "log_std_init" not in attributes["policy_kwargs"]  # it may be
    attributes["_recipe"] = recipe | dict(defaults=defaults)
    if isinstance(net_arch := attributes["policy_kwargs"].get("net_arch"), dict) and "qf" in net_arch:
        attributes["policy_kwargs"] = attributes["policy_kwargs"] | dict(net_arch=dict(vf=[]) | net_arch)


def _has_images(attributes: dict[str, Any]) -> bool:
    space = attributes["observation_space"]
    return any(len(part.shape) >= 3 for part in getattr(space, "spaces", {None: space}).values())


def upgrade_model(model: Any) -> None:
    """Once it is loaded. It was the model that knew of masks."""
    model.policy.unit_scaling.needs_masks = vars(model).pop("_masked", False)


def is_parts_state(state: dict[str, Any]) -> bool:
    return "critic" in state and "kind" not in state and "kind" not in state["critic"]


def parts_state(state: dict[str, Any]) -> dict[str, Any]:
    """No part named its kind."""
    upgraded = {name: part | dict(kind=name) for name, part in state.items() if name != "estimator"}
    upgraded["critic"] = _critic_state(state["critic"])
    if "norm" not in state:
        return upgraded | dict(kind="parts")
    upgraded["norm"]["kind"] = "fisher" if "factors" in state["norm"] else "euclidean"
    upgraded["rule"]["pace"] = state["rule"]["pace"] | dict(kind="pace")
    upgraded["averaging"]["anchor"] = None
    return upgraded | dict(kind="cubic parts")


def _critic_state(state: dict[str, Any]) -> dict[str, Any]:
    confirmed = state["ceiling"]["confirmed"]
    ceiling = dict(kind="ceiling", sizes=[confirmed] * 8 * bool(confirmed), times=[0] * 8 * bool(confirmed), steps=0)
    if state.keys() == {"ceiling"}:
        return dict(kind="episode returns", ceiling=ceiling)
    kind = f"gaussian action values, layers {CRITIC_LAYERS}"
    state = {name.replace("inherited", "pretrained"): value for name, value in state.items()}
    return state | dict(kind=kind, ceiling=ceiling)


def scaling_state(state: dict[str, th.Tensor]) -> dict[str, th.Tensor]:
    """Also for the buffers of a policy that was pickled whole."""
    if "birthmarks" not in state:
        return state
    renamed = {key.replace("birthmarks", "initial_sizes"): value for key, value in state.items()}
    return renamed | dict(needs_masks=state["birthmarks"].new_zeros(()))


def standardizer_state(state: dict[str, Any], prefix: str = "") -> None:
    """In place. All features were standardized, and shared one clip."""
    if f"{prefix}clip" in state and f"{prefix}whole" not in state:
        state[f"{prefix}whole"] = th.zeros_like(state[f"{prefix}shift"])
        state[f"{prefix}clip"] = state[f"{prefix}clip"] + state[f"{prefix}whole"]


def replay_contents(contents: Any) -> Any:
    """There were no masks, and no checksum."""
    is_old = isinstance(contents, dict) and contents.keys() == {"obs", "actions", "rewards", "kinds"}
    return contents | dict(masks=None, checksum=None) if is_old else contents
