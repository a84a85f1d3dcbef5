"""Writing a replay, and reading and checking one."""

import pickle
import warnings
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_crpn import migrations
from sb3_crpn.policies.memory import memory_in
from sb3_crpn.policies.shapes import choice_sizes, parts_of
from sb3_crpn.replay.store import Rows, Store
from sb3_crpn.rollouts.batch import map_obs
from sb3_crpn.rollouts.normalization import Normalization


def describe(space: spaces.Space) -> str:
    """As text that tells spaces apart, whatever the versions of Gymnasium and NumPy."""
    if isinstance(space, spaces.Dict):
        decays = f" with decays {memory.decays.ravel().tolist()}" if (memory := memory_in(space)) else ""
        return f"Dict({', '.join(f'{key!r}: {describe(part)}' for key, part in sorted(space.spaces.items()))}){decays}"
    if isinstance(space, spaces.Box):
        with np.errstate(over="ignore"):
            bounds = np.array([space.low, space.high], np.float32) + np.float32(0)  # which turns -0 into 0
        details = f", bounds {zlib.crc32(bounds.tobytes()):08x}" * bool((bounds.T.reshape(-1, 2)[0] != bounds.T).any())
        return f"Box({bounds.min():g}, {bounds.max():g}, {space.shape}{details})"
    return f"{type(space).__name__}({space.shape if isinstance(space, spaces.MultiBinary) else choice_sizes(space)})"


def describe_spaces(store: Store) -> str:
    return f"observations {describe(store.observation_space)} and actions {describe(store.action_space)}"


def _checksum(arrays: Iterable[np.ndarray], text: str = "") -> int:
    total = zlib.crc32(text.encode())
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).ravel().data, zlib.crc32(f"{array.dtype}{array.shape}".encode(), total))
    return total


def write(store: Store, file: Any) -> None:
    rows, described = store.at(np.arange(store.first, store.end)), describe_spaces(store)
    contents = dict(format=migrations.FORMAT_VERSION, spaces=described, checksum=_checksum(rows.arrays(), described))
    pickle.dump(
        contents | dict(rows=rows._asdict(), n_outdated=store.current - store.first), file, protocol=pickle.HIGHEST_PROTOCOL
    )


def read(store: Store, file: Any, name: object, normalization: Normalization) -> None:
    """Replace all rows with a file's. After an error they are as they were."""
    try:
        contents = pickle.load(file)
        contents = migrations.upgrade_replay(contents, _checksum, normalization.to_env)
        rows, described, n_outdated = Rows(**contents["rows"]), contents["spaces"], contents["n_outdated"]
        sound = contents["checksum"] in (None, _checksum(rows.arrays(), described or ""))
        sound &= (
            contents["format"] <= migrations.FORMAT_VERSION
            and _is_sound(rows)
            and bool(not n_outdated or rows.gaps[n_outdated:].any())
        )
    except Exception as error:  # unpickling a damaged file can raise anything
        raise ValueError(f"{name} is damaged, or is no replay that save_replay_buffer wrote: {error!r}") from error
    if not sound:
        raise ValueError(f"The replay {name} is damaged, or from a newer sb3-crpn. Restore it, or resume without it.")
    if described not in (None, describe_spaces(store)) or not _fits(rows, store):
        raise ValueError(
            f"The replay {name} is of other spaces: it has {described or f'shapes {_shapes(rows)}'}, and this model has "
            f"{describe_spaces(store)}. Load the replay that was saved with this model."
        )
    if len(rows.gaps) > store.capacity:
        warnings.warn(
            f"Only the latest {store.capacity / len(rows.gaps):.0%} of the replay {name} fit in max_replay_bytes="
            f"{store.max_bytes:,}. To keep all of it, raise model.max_replay_bytes and load it again.",
            stacklevel=3,
        )
    store.replace_rows(rows, n_outdated)


def _is_sound(rows: Rows) -> bool:
    whole = all(
        len(array) == len(rows.gaps) and (array.dtype.kind != "f" or np.isfinite(array).all()) for array in rows.arrays()
    )
    return bool(whole and (rows.gaps >= 0).all() and (rows.gaps < np.arange(len(rows.gaps), 0, -1)).all())


def _shapes(rows: Rows) -> Any:
    return [map_obs(lambda x: x.shape[1:], field) for field in (rows.obs, rows.actions)]


def _fits(rows: Rows, store: Store) -> bool:
    """As far as the numbers themselves show it."""
    if _shapes(rows) != _shapes(store.rows):
        return False
    if rows.masks is not None and rows.masks.shape[1] != sum(choice_sizes(store.action_space)):
        return False
    pairs = [(space, rows.obs if key is None else rows.obs[key]) for key, space in parts_of(store.observation_space).items()]
    return all(
        ((array >= 0) & (array < choice_sizes(space)) & (array % 1 == 0)).all()
        for space, array in [*pairs, (store.action_space, rows.actions)]
        if not isinstance(space, spaces.Box) and array.ndim == 2
    )
