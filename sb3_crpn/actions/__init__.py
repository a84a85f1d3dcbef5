"""All that depends on the kind of action."""

from sb3_crpn.actions.base import ActionModel
from sb3_crpn.actions.categorical import CategoricalActions
from sb3_crpn.actions.gaussian import GaussianActions
from sb3_crpn.actions.mixed import MixedActions

ACTION_MODELS: dict[str, type[ActionModel]] = {
    "gaussian": GaussianActions,
    "categorical": CategoricalActions,
    "mixed": MixedActions,
}
