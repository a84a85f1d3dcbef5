"""What a space holds, and its samples as flat vectors."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
MIN_FRAME = 36  # pixels a side: the least that SB3's NatureCNN takes


class Mixed(spaces.Box):
    """Some ``amounts``, and after them the indices of choices whose sizes are ``nvec``. Saved policies name this class."""

    def __init__(self, amounts: spaces.Box, sizes: list[int]):
        self.amounts, self.nvec = amounts, np.array(sizes)
        low, high = np.append(amounts.low, 0 * self.nvec), np.append(amounts.high, self.nvec - 1)
        super().__init__(low.astype(np.float32), high.astype(np.float32), dtype=np.float32)


def amounts_of(space: spaces.Space) -> spaces.Box | None:
    """The continuous part of a flat action space."""
    return space.amounts if isinstance(space, Mixed) else space if isinstance(space, spaces.Box) else None


def n_amounts(space: spaces.Space) -> int:
    return 0 if (amounts := amounts_of(space)) is None else amounts.low.size


def leaves_of(space: spaces.Space) -> dict[tuple[Any, ...], Any]:
    """The innermost parts of nested Dicts and Tuples, in order, each under the keys and indices that lead to it."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {(): space}
    parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return {(key, *path): leaf for key, each in parts for path, leaf in leaves_of(each).items()}


def parts_of(space: spaces.Space) -> dict[str | None, spaces.Space]:
    """The parts of a Dict by key, or any other space under the key None."""
    return {**space.spaces} if isinstance(space, spaces.Dict) else {None: space}  # type: ignore[dict-item]


def part(sample: Any, key: str | None) -> Any:
    """Of a sample, under a key of ``parts_of``."""
    return sample if key is None else sample[key]


def is_image(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and (is_image_space(space) or len(space.shape) >= 3)


def has_images(space: spaces.Space) -> bool:
    return any(map(is_image, parts_of(space).values()))


def is_frame(space: spaces.Space) -> bool:
    """A large image. A smaller one is a board."""
    return is_image(space) and sorted(space.shape or ())[-2] >= MIN_FRAME


def has_frames(space: spaces.Space) -> bool:
    return any(map(is_frame, parts_of(space).values()))


def has_goals(space: spaces.Space) -> bool:
    parts = parts_of(space)
    return ACHIEVED in parts and DESIRED in parts and parts[ACHIEVED].shape == parts[DESIRED].shape


def choice_sizes(space: spaces.Space) -> list[int]:
    """A mask has an entry for each value of each choice, as in sb3-contrib: two for a bit, and none for a Box."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [size for leaf in leaves_of(space).values() for size in choice_sizes(leaf)]
    if isinstance(space, spaces.MultiBinary):
        return [2] * space.shape[0]
    return np.ravel(getattr(space, "nvec", getattr(space, "n", []))).tolist()


def flat_size(space: spaces.Space) -> int:
    """The width of ``flattened``. SB3's own count keeps the space's dtype, and overflows."""
    if isinstance(space, Mixed):
        return n_amounts(space) + sum(choice_sizes(space))
    return sum(
        sum(choice_sizes(each)) if isinstance(each, spaces.Discrete | spaces.MultiDiscrete) else int(np.prod(each.shape or 1))
        for each in parts_of(space).values()
    )


def countable(space: spaces.Space, width: float) -> spaces.Space:
    """The same values in int64, where their own dtype cannot count to ``width``: SB3 adds up sizes in that."""
    if isinstance(space, spaces.Dict):
        parts = {key: countable(each, width) for key, each in space.items()}
        return space if parts == space.spaces else spaces.Dict(list(parts.items()))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.iinfo(str(space.dtype)).max < width:
        return spaces.MultiDiscrete(choice_sizes(space)) if space.shape else spaces.Discrete(choice_sizes(space)[0])
    return space


def flattened(space: spaces.Space, samples: Any, xp: Any = np) -> Any:
    """A batch as SB3's flattening extractors give it: float32 rows, with choices one-hot. ``xp`` is NumPy or torch."""
    if isinstance(space, spaces.Dict):
        return xp.concatenate([flattened(each, samples[key], xp) for key, each in space.spaces.items()], 1)
    rows = samples.reshape(samples.shape[0], -1)
    if isinstance(space, Mixed):
        amounts, picks = rows[:, : n_amounts(space)], rows[:, n_amounts(space) :]
        rows = xp.concatenate([amounts, flattened(spaces.MultiDiscrete(space.nvec), picks, xp)], 1)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        like = {} if xp is np else dict(device=rows.device)
        rows = xp.concatenate([rows[:, i, None] == xp.arange(size, **like) for i, size in enumerate(choice_sizes(space))], 1)
    return rows.astype(np.float32, copy=False) if xp is np else rows.float()


def as_masks(space: spaces.Space, actions: np.ndarray) -> np.ndarray:
    """The masks that allow only the choices of ``actions``."""
    sizes, picks = choice_sizes(space), actions.reshape(len(actions), -1)[:, n_amounts(space) :]
    return flattened(spaces.MultiDiscrete(sizes), picks) > 0 if sizes else picks > 0
