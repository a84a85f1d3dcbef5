"""
Writing a replay, and reading and checking one. A file is a run of pickles: a header, and then the rows in pieces, so that
neither direction needs a second copy of them all. Each has a checksum.
"""

import pickle
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_crpn import migrations
from sb3_crpn.policies.memory import memory_in
from sb3_crpn.policies.shapes import choice_sizes, leaves_of, parts_of
from sb3_crpn.policies.structure import structure_of
from sb3_crpn.replay import foreign
from sb3_crpn.replay.buffer import Replay
from sb3_crpn.replay.ring import Rows
from sb3_crpn.replay.store import Store
from sb3_crpn.rollouts.batch import map_obs
from sb3_crpn.rollouts.guards import is_finite
from sb3_crpn.rollouts.normalization import Normalization

N_PIECES, MIN_PIECE = 32, 16  # the second in rows


def describe(space: spaces.Space) -> str:
    """As text that tells spaces apart, whatever the versions of Gymnasium and NumPy."""
    if isinstance(space, spaces.Dict):
        decays = f" with decays {memory.decays.ravel().tolist()}" if (memory := memory_in(space)) else ""
        decays += f" and {memory.lags} lags" if memory and memory.lags else ""
        return f"Dict({', '.join(f'{key!r}: {describe(part)}' for key, part in sorted(space.spaces.items()))}){decays}"
    if (structure := structure_of(space)) is not None:
        return f"({', '.join(f'{list(path)}: {describe(part)}' for path, part in leaves_of(structure).items())})"
    if isinstance(space, spaces.Box):
        with np.errstate(over="ignore"):
            bounds = np.array([space.low, space.high], np.float32) + np.float32(0)  # which turns -0 into 0
        details = f", bounds {zlib.crc32(bounds.tobytes()):08x}" * bool((bounds.T.reshape(-1, 2)[0] != bounds.T).any())
        return f"Box({bounds.min():g}, {bounds.max():g}, {space.shape}{details})"
    return f"{type(space).__name__}({space.shape if isinstance(space, spaces.MultiBinary) else choice_sizes(space)})"


def describe_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> str:
    return f"observations {describe(observation_space)} and actions {describe(action_space)}"


def _checksum(arrays: Iterable[np.ndarray], text: str = "") -> int:
    total = zlib.crc32(text.encode())
    for array in arrays:
        total = zlib.crc32(f"{array.dtype}{array.shape}".encode(), total)
        for data in array if array.dtype == object else [np.ascontiguousarray(array).ravel().data]:
            total = zlib.crc32(data, total)
    return total


def _pieces(count: int) -> Iterator[slice]:
    """At least one."""
    size = max(-(-count // N_PIECES), MIN_PIECE)
    return (slice(start, min(start + size, count)) for start in range(0, max(count, 1), size))


def write(store: Store, file: Any) -> None:
    count = store.end - store.first
    header = dict(
        format=migrations.FORMAT_VERSION, spaces=describe_spaces(store.observation_space, store.action_space), count=count
    )
    pickle.dump(header | dict(checksum=_checksum([], repr(header))), file)
    for piece in _pieces(count):
        rows = store.at(store.first + np.arange(piece.start, piece.stop))
        pickle.dump((rows._asdict(), _checksum(rows.arrays())), file, protocol=pickle.HIGHEST_PROTOCOL)


def _read_rows(header: dict[str, Any], file: Any) -> Rows:
    if header.pop("checksum") != _checksum([], repr(header)) or header["format"] > migrations.FORMAT_VERSION:
        raise ValueError("its header is damaged, or from a newer sb3-crpn")
    whole = None
    for piece in _pieces(header["count"]):
        fields, checksum = pickle.load(file)
        if checksum != _checksum((rows := Rows(**fields)).arrays()):
            raise ValueError("its checksum does not match")
        whole = whole or rows.map(lambda array: np.empty((header["count"], *array.shape[1:]), array.dtype))
        whole.map(lambda target, array, piece=piece: target.__setitem__(piece, array), rows)
    assert whole is not None
    return whole


def read(replay: Replay, file: Any, name: object, normalization: Normalization) -> None:
    """Replace all rows with those of a file of ours or of SB3's. After an error they are as they were."""
    with _damage_named(name):
        first = pickle.load(file)
    count = (
        _take_foreign(replay, first, name)
        if isinstance(first, ReplayBuffer)
        else _take(replay, first, file, name, normalization)
    )
    if (kept := replay.end - replay.first) < count:
        warnings.warn(
            f"Only the latest {kept / count:.0%} of the replay {name} fit in max_replay_bytes={replay.max_bytes:,}. To keep "
            "all of it, raise model.max_replay_bytes and load it again.",
            stacklevel=3,
        )


@contextmanager
def _damage_named(name: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # unpickling a damaged file can raise anything
        raise ValueError(
            f"{name} is damaged, or is no replay that save_replay_buffer wrote: {error!r}. Restore it, or resume without it."
        ) from error


def _other_spaces(name: object, found: str, wanted: str) -> ValueError:
    return ValueError(
        f"The replay {name} is of other spaces: it has {found}, and this model has {wanted}. Load one of this model's task."
    )


def _take(store: Store, first: Any, file: Any, name: object, normalization: Normalization) -> int:
    """From the file's first pickle on. Gives the number of its rows."""
    with _damage_named(name):
        header = migrations.upgrade_replay(first, _checksum, normalization.to_env)
        rows = Rows(**header["rows"]) if "rows" in header else _read_rows(header, file)
        count, described = len(rows.gaps), header["spaces"]
        pieces = [(rows.map(lambda array, piece=piece: array[piece]), count - piece.start) for piece in _pieces(count)]
        if not all(_is_sound(*each) for each in pieces):
            raise ValueError("its rows are not those of episodes")
    wanted = describe_spaces(store.observation_space, store.action_space)
    if described not in (None, wanted) or not all(_fits(piece, store) for piece, _ in pieces):
        raise _other_spaces(name, described or f"shapes {_shapes(rows)}", wanted)
    store.replace_rows(rows)
    return count


def _take_foreign(replay: Replay, buffer: ReplayBuffer, name: object) -> int:
    with _damage_named(name):
        steps, found = foreign.steps_in(buffer), describe_spaces(buffer.observation_space, buffer.action_space)
        if not all(map(is_finite, (steps.obs, steps.next_obs, steps.actions, steps.rewards))):
            raise ValueError("it holds numbers that are not finite")
    if found != (wanted := describe_spaces(replay.observed, replay.action_space)):
        raise _other_spaces(name, found, wanted)
    replay.reset()
    if steps.ended.size:
        replay.record(steps, np.zeros(buffer.n_envs, dtype=bool), played=False)
    return steps.ended.size + int(steps.ended.sum())


def _is_sound(rows: Rows, n_left: int) -> bool:
    """``n_left`` counts the file's rows from the first of these on."""
    whole = all(
        len(array) == len(rows.gaps) and (array.dtype.kind != "f" or np.isfinite(array).all()) for array in rows.arrays()
    )
    return bool(whole and (rows.gaps >= 0).all() and (rows.gaps < n_left - np.arange(len(rows.gaps))).all())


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
