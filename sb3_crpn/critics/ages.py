"""
When old steps count as new. A step's age is an input of the critic, whose values are read at age 0, so that they follow a task
that changes. In one that does not, the critic would then learn from the latest steps alone.
"""

import torch as th

from sb3_crpn.critics import fitting
from sb3_crpn.critics.heads import Errors, Examples
from sb3_crpn.critics.q_network import QNetwork

MAX_UNDATED = 0.8  # the rest keep their age, so that a change can show


def undated_share(network: QNetwork, examples: Examples, errors: Errors) -> float:
    """
    The share of old steps that are to be fitted at age 0. It falls as far as their age helps to predict their returns,
    and as far as the examples' returns vary more than today's.

    :param errors: Those of the examples, at their own ages
    """
    if (old := examples.ages > 0).sum() < 2:
        return MAX_UNDATED
    as_new = fitting.errors_of(network, examples._replace(ages=th.zeros_like(examples.ages)))
    unchanged = float(errors.each[old].square().mean() / as_new.each[old].square().mean().clamp(min=1e-30))
    return MAX_UNDATED * min(unchanged, 1.0) / max(float(examples.returns.var()), 1.0)
