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
from stable_baselines3.common.save_util import load_from_zip_file, open_path
from stable_baselines3.common.type_aliases import GymEnv

from sb3_crpn.algorithms import format_1, settings
from sb3_crpn.policies.actor import uncompiled

SelfCheckpointed = TypeVar("SelfCheckpointed", bound="Checkpointed")

FORMAT_VERSION = 2


def beside_folder(path: Any) -> Any:
    """The Zoo keeps a model beside a folder of its name, in which a dot then marks no suffix."""
    return f"{Path(path)}.zip" if isinstance(path, str | os.PathLike) and os.path.isdir(path) else path


def read_data(path: str | Path | BufferedIOBase) -> dict[str, Any]:
    """A saved model's attributes, with the pickled ones left as text: a newer file may hold what we cannot unpickle."""
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            return json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not a saved model, or is damaged: {error}") from error
    finally:
        if file is not path:
            file.close()


def check_data(data: dict[str, Any], algorithm: type) -> None:
    if (version := data.get("_format_version")) is None:
        raise ValueError(
            "This file was not saved by sb3-crpn. Load it with the algorithm that saved it; to reuse its weights, "
            "call model.policy.load_state_dict(other.policy.state_dict(), strict=False)."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format {version} by a newer sb3-crpn, and this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade sb3-crpn to load it."
        )
    # CRPN and ACRPN differ only in how hard they solve, so each reads the other's files
    if ("alpha" in data) != ("alpha" in settings.argument_names(algorithm)):
        saver = "ACRPN" if "max_products" in data else "CRPN" if "alpha" in data else "REINFORCE"
        raise ValueError(
            f"This model was saved by {saver}, whose settings mean other things to {algorithm.__name__}. Use {saver}.load, "
            "or take only its weights with model.set_parameters(path)."
        )


@contextmanager
def replacing(path: str | os.PathLike[str], suffix: str) -> Iterator[BufferedIOBase]:
    """A file that takes the place of ``path`` only once it is complete. As in SB3, a bare name gains ``suffix``."""
    target = Path(path)
    target = (target if target.suffix else Path(f"{target}{suffix}")).resolve()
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
        with replacing(beside_folder(path), ".zip") as file:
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
        check_data(data := read_data(path := beside_folder(path)), cls)
        kwargs |= settings.parse(kwargs)
        if "_defaulted" in data:  # what is passed now is no default, even if it has the default's value
            kwargs["_defaulted"] = {name: pair for name, pair in data["_defaulted"].items() if name not in kwargs}
        if "n_steps" in kwargs:
            kwargs["_default_n_steps"] = None
        if "stats_window_size" in kwargs:
            kwargs["_stats_window_size"] = kwargs.pop("stats_window_size")
        return super().load(path, env, device, custom_objects, print_system_info, force_reset, **kwargs)

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """As in SB3. Without ``exact_match``, the state of another kind of optimizer is left out."""
        stored = load_path_or_dict
        if not isinstance(stored, dict):
            stored = load_from_zip_file(beside_folder(stored), device=device, load_data=False)[1]
        parameters = dict(stored)
        if "_memory" in parameters:
            parameters["_parts"] = format_1.parts_state(parameters.pop("_memory"))
        if not exact_match and not _fits(parameters.get("policy.optimizer"), self.policy.optimizer):
            parameters.pop("policy.optimizer", None)
        wrapper, self.policy = self.policy, uncompiled(self.policy)
        try:
            super().set_parameters(parameters, exact_match, device)
        finally:
            self.policy = wrapper


def _fits(state: dict[str, Any] | None, optimizer: th.optim.Optimizer) -> bool:
    def layout(groups: list[dict[str, Any]]) -> list[tuple[int, set[str]]]:
        return [(len(group["params"]), set(group)) for group in groups]

    return state is not None and layout(state["param_groups"]) == layout(optimizer.param_groups)
