"""Writing a file without risking the one that it replaces."""

import os
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_DRAFTS = ".*." + "[0-9a-f]" * 32 + ".tmp"


def _claim(file: IO[Any]) -> None:
    """Raises ``OSError`` if a live process has claimed it. Windows needs no lock: it cannot remove a file that is open."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(_DRAFTS):
        with suppress(OSError):
            with draft.open("rb") as file:
                _claim(file)
            draft.unlink()


@contextmanager
def replacing(path: str | os.PathLike[str], suffix: str) -> Iterator[Any]:
    """A file that takes the place of ``path`` only once it is complete. As in SB3, a bare name gains ``suffix``."""
    target = Path(path)
    target = (target if target.suffix else Path(f"{target}{suffix}")).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(target.parent)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o666 if mode is None else mode)) as file:
            with suppress(OSError):  # some file systems have no locks, and then no draft is taken for abandoned
                _claim(file)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if mode is not None:
                draft.chmod(mode)
            if sys.platform == "win32":
                file.close()
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
