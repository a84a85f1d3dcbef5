"""All that reads older files. Each module turns what its format stored into what the next one stores."""

from collections.abc import Callable
from typing import Any

from sb3_crpn.migrations import format_1, format_2, format_3, format_4

FORMAT_VERSION = 5


def upgrade_attributes(attributes: dict[str, Any]) -> None:
    """Change a loaded model's ``__dict__`` in place."""
    for version, module in enumerate((format_1, format_2, format_3), start=1):
        if attributes["_format_version"] <= version:
            module.upgrade_attributes(attributes)
    attributes["_format_version"] = FORMAT_VERSION


def upgrade_model(model: Any, version: int) -> None:
    """What can only be done once a model of that format has its weights."""
    for number, module in ((2, format_2), (3, format_3)):
        if version <= number:
            module.upgrade_model(model)


def upgrade_parameters(parameters: dict[str, Any], like: dict[str, Any]) -> dict[str, Any]:
    """
    They come without a version, as ``set_parameters`` reads nothing else. The policy's are brought up as they load.

    :param like: The state of the model's parts
    """
    parameters = dict(parameters)
    if "_memory" in parameters:
        parameters["_parts"] = format_1.parts_state(parameters.pop("_memory"))
    if format_2.is_parts_state(parameters.get("_parts", {})):
        parameters["_parts"] = format_2.parts_state(parameters["_parts"])
    if format_3.is_parts_state(parameters.get("_parts", {})):
        parameters["_parts"] = format_3.parts_state(parameters["_parts"])
    if format_4.is_parts_state(parameters.get("_parts", {})):
        parameters["_parts"] = format_4.parts_state(parameters["_parts"], like)
    return parameters


def upgrade_replay(contents: Any, checksum: Callable[..., int], to_env: Callable[[Any], Any]) -> Any:
    """
    From the first pickle of a file to its header, which for older formats also holds all ``rows``.
    ``checksum`` is of some arrays, and ``to_env`` undoes the model's VecNormalize.
    """
    if "format" not in contents:
        contents = format_3.replay_contents(format_2.replay_contents(contents), checksum, to_env)
    return format_4.replay_contents(contents, checksum) if contents["format"] == 4 else contents
