"""Saving and loading models."""

import copy
import json
import os
import zipfile
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import asdict
from io import BufferedIOBase
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, open_path
from stable_baselines3.common.type_aliases import GymEnv
from torch.utils._pytree import tree_map_only

from sb3_crpn.algorithms import settings
from sb3_crpn.algorithms.files import replacing
from sb3_crpn.migrations import FORMAT_VERSION, upgrade_model, upgrade_parameters
from sb3_crpn.parts import Part, Recipe
from sb3_crpn.policies.actor import uncompiled

_NOT_MODULES = ("_parts", "policy.optimizer")
SelfCheckpointed = TypeVar("SelfCheckpointed", bound="Checkpointed")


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


class Checkpointed(OnPolicyAlgorithm):
    """SB3's ``save`` and ``load``, with checks, and safe against a kill."""

    _recipe: Recipe
    _parts: Part

    def save(
        self,
        path: str | os.PathLike[str] | BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """As in SB3, but an existing file is replaced only once the new one is complete."""
        stored = copy.copy(self)
        vars(stored)["_recipe"] = asdict(self._recipe)  # as JSON, not a pickle
        if not isinstance(path, str | os.PathLike):
            return OnPolicyAlgorithm.save(stored, path, exclude, include)
        with replacing(beside_folder(path), ".zip") as file:
            OnPolicyAlgorithm.save(stored, file, exclude, include)

    def get_parameters(self) -> dict[str, dict[str, Any]]:
        """With Python's numbers for NumPy's, which a schedule or callback may have brought in, and which ``load`` refuses."""
        parameters = super().get_parameters()
        return parameters | {name: tree_map_only(np.generic, np.generic.item, parameters[name]) for name in _NOT_MODULES}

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
        stored = data.get("memory", False)
        if (memory := kwargs.pop("memory", stored)) not in (stored, bool(stored)):
            raise ValueError(f"memory={memory!r} changes the policy's inputs, so it needs a new model. Leave it out of load.")
        if "n_steps" in kwargs:
            kwargs["_default_n_steps"] = None
        if "stats_window_size" in kwargs:
            kwargs["_stats_window_size"] = kwargs.pop("stats_window_size")
        compared = {name: kwargs.pop(name) for name in kwargs.keys() & {"policy_kwargs"}}
        model = super().load(path, env, device, custom_objects, print_system_info, force_reset, **compared)
        upgrade_model(model, data["_format_version"])
        if kwargs:
            model._change_settings(kwargs)
        return model

    @abstractmethod
    def _change_settings(self, changes: dict[str, Any]) -> None:
        """Of a model that has just been loaded."""

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """As in SB3. Without ``exact_match``, the state of another kind of optimizer is left out."""
        stored = load_path_or_dict
        if not isinstance(stored, dict):
            stored = load_from_zip_file(beside_folder(stored), device=device, load_data=False)[1]
        parameters = upgrade_parameters(stored, self._parts.state_dict())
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
