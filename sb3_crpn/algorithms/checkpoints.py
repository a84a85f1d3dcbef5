"""The saved format's version, and writing a file without risking the one it replaces."""

import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from stable_baselines3.common.save_util import open_path

FORMAT_VERSION = 1


def check_format(path: str | Path | BufferedIOBase) -> None:
    """Read the version alone, since a newer file may hold objects that this release cannot unpickle."""
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            version = json.loads(archive.read("data")).get("_format_version")
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not a saved model, or is damaged: {error}") from error
    finally:
        if file is not path:
            file.close()
    if version is None:
        raise ValueError(
            "This file was not saved by sb3-crpn. Load it with the algorithm that saved it; to reuse its weights, "
            "call model.policy.load_state_dict(other.policy.state_dict(), strict=False)."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format {version} by a newer sb3-crpn, and this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade sb3-crpn to load it."
        )


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BufferedIOBase]:
    """A file that takes the place of ``path`` only once it is complete. As in SB3, a bare name gains ``.zip``."""
    target = Path(path)
    target = (target if target.suffix else Path(f"{target}.zip")).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
