"""Saving and loading: the format's version, and writing a file without risking the one it replaces."""

import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.type_aliases import GymEnv

from sb3_crpn.algorithms import settings

SelfCheckpointed = TypeVar("SelfCheckpointed", bound="Checkpointed")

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


class Checkpointed(OnPolicyAlgorithm):
    """SB3's ``save`` and ``load``, with those safeguards."""

    def save(
        self,
        path: str | os.PathLike[str] | BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """As in SB3, but an existing file is replaced only once the new one is complete."""
        if not isinstance(path, str | os.PathLike):
            return super().save(path, exclude, include)
        with replacing(path) as file:
            super().save(file, exclude, include)

    @classmethod
    def load(
        cls: type[SelfCheckpointed],
        path: Any,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfCheckpointed:
        """As in SB3, with ``kwargs`` checked like the constructor's arguments."""
        settings.check_names(cls.__name__, kwargs, [*settings.argument_names(cls), "n_envs"])
        check_format(path)
        kwargs |= settings.parse(kwargs)
        if "n_steps" in kwargs:
            kwargs["_default_n_steps"] = None
        if "stats_window_size" in kwargs:
            kwargs["_stats_window_size"] = kwargs.pop("stats_window_size")
        return super().load(path, env, device, custom_objects, print_system_info, force_reset, **kwargs)
