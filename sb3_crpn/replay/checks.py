"""From what a user passes as observations, actions and rewards to arrays, or to an error that names what is wrong."""

import reprlib
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_crpn.policies.shapes import choice_sizes, leaves_of
from sb3_crpn.policies.structure import pack, structure_of


def checked(caller: str, name: str, values: Any, space: spaces.Space, count: int, rounds: bool = False) -> Any:
    """
    As arrays with ``count`` rows.

    :param rounds: Whether a Box of integers takes other numbers too, as it does from a policy
    """

    def error(wanted: str) -> ValueError:
        return ValueError(f"{caller} needs {name} as {wanted}, not {reprlib.repr(values)}.")

    if isinstance(space, spaces.Dict):
        if not isinstance(values, dict) or not values.keys() >= set(space):
            raise error(f"a dictionary with the keys {list(space)}")
        return {key: checked(caller, f"{name}[{key!r}]", values[key], each, count) for key, each in space.items()}
    shape = (count, *(space.shape or (1,)))
    try:
        array = np.asarray(values)
        array = array if array.dtype.kind in "biuf" else np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError):
        raise error(f"numbers of shape {shape}") from None
    # Axes of length 1 are free. Others in another order, as an image's, would be scrambled.
    if array.shape != (np.prod(shape),) and [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(f"{caller} needs {name} as finite numbers of shape {shape}, not of shape {array.shape}.")
    array = array.reshape(shape)
    if array.dtype.kind == "f" and not (finite := np.abs(array) <= np.finfo(np.float32).max).all():
        raise ValueError(
            f"{caller} needs {name} as finite numbers, but row {np.argwhere(~finite)[0, 0]} has {array[~finite][0]}."
        )
    if not isinstance(space, spaces.Box):
        sizes = 2 if isinstance(space, spaces.MultiBinary) else choice_sizes(space)
        if ((array < 0) | (array >= sizes) | (array % 1 != 0)).any():
            raise error(f"whole numbers within {space}")
    elif not rounds and np.dtype(space.dtype).kind != "f" and (array.astype(space.dtype) != array).any():
        raise error(f"whole numbers of type {space.dtype}")
    return array


def _is_sequence_of_structures(actions: Any) -> bool:
    listed = isinstance(actions, list) or (isinstance(actions, np.ndarray) and actions.dtype == object and actions.ndim == 1)
    return listed and all(isinstance(each, dict | tuple) for each in actions)


def _part(caller: str, name: str, actions: Any, path: tuple[Any, ...]) -> Any:
    try:
        if _is_sequence_of_structures(actions):
            return [reduce(getitem, path, each) for each in actions]
        return reduce(getitem, path, actions)
    except (LookupError, TypeError):
        raise ValueError(f"{caller} needs {name} with the part {list(path)}, not {reprlib.repr(actions)}.") from None


def count_actions(actions: Any, space: spaces.Space) -> int | None:
    """How many there are in a batch, or None for a single one. ``space`` is the policy's."""
    path, leaf = next(iter(leaves_of(structure_of(space) or space).items()))
    first = _part("action_values", "actions", actions, path)
    return len(first) if np.ndim(first) > len(leaf.shape) else None


def checked_actions(caller: str, name: str, actions: Any, space: spaces.Space, count: int) -> np.ndarray:
    """
    As ``count`` rows of the policy's ``space``. Dict or Tuple actions may be a sequence of structures, or one structure
    of batches.
    """
    if (structure := structure_of(space)) is None:
        rows = checked(caller, name, actions, space, count, rounds=True).reshape(count, -1)
    else:
        parts = leaves_of(structure).items()
        rows = pack(
            space,
            [
                checked(caller, f"{name}{list(path)}", _part(caller, name, actions, path), leaf, count, True)
                for path, leaf in parts
            ],
        )
    return rows.astype(np.float64)


def clipped(space: spaces.Space, actions: np.ndarray) -> np.ndarray:
    """Rows of actions, as the environment is sent them."""
    return actions.clip(space.low.ravel(), space.high.ravel()) if isinstance(space, spaces.Box) else actions
