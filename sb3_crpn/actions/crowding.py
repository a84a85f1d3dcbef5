"""
With many continuous actions, each step says little about any one of them, and the policy finds the critic's errors sooner
than the data corrects them. So some of the learner's numbers have one value for few actions and another for many.
"""

FEW_AMOUNTS, MANY_AMOUNTS = 6, 18


def by_count(n_amounts: int, few: float, many: float) -> float:
    """Linear between the two."""
    return few + (many - few) * min(max((n_amounts - FEW_AMOUNTS) / (MANY_AMOUNTS - FEW_AMOUNTS), 0.0), 1.0)
