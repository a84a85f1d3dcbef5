"""Going on with a Zoo study that an earlier release began."""

from collections.abc import Sequence
from typing import Any


def entries_of_study(trials: Sequence[Any]) -> str | None:
    """
    The packaged file whose entries the trials were searched on top of, if it is not the algorithm's own. Trials that do
    not name it had value_critic.yml if they had the value critic.
    """
    default = "value_critic.yml" if "one_minus_gae_lambda" in trials[0].params else None
    return name if (name := trials[0].user_attrs.get("entries", default)) == "value_critic.yml" else None
