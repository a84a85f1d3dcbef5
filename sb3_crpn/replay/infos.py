"""
Keeping only what an environment's methods read of each step's info. They are shown dictionaries that note what is looked
up in them. A ``Path`` is the keys that lead to a value in nested dictionaries.
"""

import copy
import pickle
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

Path = tuple[Any, ...]
MAX_COPIED = 4096  # numbers

#: What has been read in this process, which may be a worker's
_read: set[Path] = set()


def take_read_paths() -> set[Path]:
    """Those since the last call in this process."""
    found = set(_read)
    _read.difference_update(found)
    return found


class Watched(dict[Any, Any]):
    """A dictionary that is taken as a whole, as in a loop, counts as read whole."""

    def __init__(self, contents: Any, path: Path = ()):
        super().__init__(contents)
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return Watched, (list(super().items()), self._path)

    def __getitem__(self, key: Any) -> Any:
        if type(value := super().__getitem__(key)) is dict and value:
            return Watched(value, (*self._path, key))
        _read.add((*self._path, key))
        return value

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if super().__contains__(key) else default

    def __contains__(self, key: Any) -> bool:
        _read.add((*self._path, key))
        return super().__contains__(key)

    def __getattribute__(self, name: str) -> Any:
        if name in ("keys", "values", "items", "copy", "pop", "setdefault"):
            _read.add(self._path)
        return super().__getattribute__(name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def __len__(self) -> int:
        if self._path:  # whether the info itself is empty says nothing, since SB3 adds to it
            _read.add(self._path)
        return super().__len__()


def snapshot(value: Any) -> Any:
    """A vector environment may refill its infos. Only what is cheap to copy is copied, since most is never read."""
    if type(value) is dict:
        return {key: snapshot(each) for key, each in value.items() if key != "terminal_observation"}
    size = value.size if isinstance(value, np.ndarray) else len(value) if isinstance(value, list) else MAX_COPIED
    return copy.copy(value) if size < MAX_COPIED else value


def packed(infos: np.ndarray, paths: Collection[Path]) -> np.ndarray:
    """For each info, a pickle of what lies at those paths, or no bytes if nothing does."""
    stems = {path[:end] for path in paths for end in range(len(path))}

    def kept(info: dict[Any, Any], path: Path) -> dict[Any, Any]:
        if path in paths:
            return info
        found = {key: value for key, value in info.items() if (*path, key) in paths or (*path, key) in stems}
        return {key: kept(value, (*path, key)) if type(value) is dict else value for key, value in found.items()}

    pickles = [_pickled(own) if (own := kept(info, ())) else b"" for info in infos.flat]
    return np.array(pickles, dtype=object).reshape(infos.shape)


def _pickled(info: dict[Any, Any]) -> bytes:
    """Without what pickle refuses. If that is read after all, the check of ``compute_reward`` says so."""
    try:
        return pickle.dumps(info)
    except Exception:
        return pickle.dumps({key: value for key, value in info.items() if len(info) > 1 and unpacked(_pickled({key: value}))})


def unpacked(data: bytes) -> dict[Any, Any]:
    return pickle.loads(data) if data else {}
