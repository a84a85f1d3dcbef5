"""
Dict and Tuple actions. The policy, the rollout buffer and the replay hold each as one vector, with the amounts first and
then the index of each choice. Only what faces the user has the structure.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_crpn.policies.shapes import Mixed, choice_sizes, leaves_of, n_amounts


def packed_space(space: spaces.Space) -> spaces.Space:
    """The flat space that stands for a Dict or a Tuple, and keeps that as its ``structure``. Any other stays as it is."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return space
    boxes, sizes = [leaf for leaf in leaves_of(space).values() if isinstance(leaf, spaces.Box)], choice_sizes(space)
    flat: Any
    if boxes:
        low, high = (
            np.concatenate([getattr(box, name).ravel() for box in boxes], dtype=np.float32) for name in ("low", "high")
        )
        flat = Mixed(spaces.Box(low, high), sizes) if sizes else spaces.Box(low, high)
    else:
        flat = spaces.MultiDiscrete(sizes)
    flat.structure = space
    return flat


def structure_of(space: spaces.Space) -> spaces.Space | None:
    return getattr(space, "structure", None)


def _columns(space: spaces.Space) -> Iterator[tuple[Any, slice]]:
    """Each part of a packed space's structure, and where it lies in the vector."""
    starts = {True: 0, False: n_amounts(space)}
    for leaf in leaves_of(structure_of(space) or space).values():
        start = starts[is_amount := isinstance(leaf, spaces.Box)]
        starts[is_amount] += int(np.prod(leaf.shape or 1))
        yield leaf, slice(start, starts[is_amount])


def pack(space: spaces.Space, parts: list[np.ndarray]) -> np.ndarray:
    """(n, width), from a batch of each of the structure's parts, in order."""
    actions = np.zeros((len(parts[0]), *(space.shape or ())))
    for (_, columns), part in zip(_columns(space), parts, strict=True):
        actions[:, columns] = part.reshape(len(part), -1)
    return actions


def unpacked_parts(space: spaces.Space, actions: Any) -> list[Any]:
    """The inverse of ``pack``, for an array or a tensor. Each part is within its own space."""
    parts = []
    for leaf, columns in _columns(space):
        part = actions[:, columns].reshape(-1, *leaf.shape)
        part = part if leaf.dtype.kind == "f" else part.round()
        if isinstance(part, th.Tensor):
            parts.append(part if leaf.dtype.kind == "f" else part.long())
        else:
            parts.append((part.clip(leaf.low, leaf.high) if isinstance(leaf, spaces.Box) else part).astype(leaf.dtype))
    return parts


def _nested(space: Any, parts: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nested(each, parts) for key, each in space.items()}
    return tuple(_nested(each, parts) for each in space) if isinstance(space, spaces.Tuple) else next(parts)


def as_structure(space: spaces.Space, actions: Any) -> Any:
    """Some packed actions as one structure of batches."""
    structure = structure_of(space)
    return actions if structure is None else _nested(structure, iter(unpacked_parts(space, actions)))


def one_for_each(space: spaces.Space, actions: np.ndarray) -> np.ndarray:
    """Some packed actions as a vector environment takes them: an array with a structure for each environment."""
    if (structure := structure_of(space)) is None:
        return actions
    found = np.empty(len(actions), dtype=object)
    for index, parts in enumerate(zip(*unpacked_parts(space, actions), strict=True)):
        found[index] = _nested(structure, iter(parts))
    return found
