"""All that reads older files. Each module turns what its format stored into what the next one stores."""

from typing import Any

from sb3_crpn.migrations import format_1, format_2

FORMAT_VERSION = 3


def upgrade_attributes(attributes: dict[str, Any]) -> None:
    """Change a loaded model's ``__dict__`` in place."""
    for version, module in enumerate((format_1, format_2), start=1):
        if attributes["_format_version"] <= version:
            module.upgrade_attributes(attributes)
    attributes["_format_version"] = FORMAT_VERSION


def upgrade_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    """They come without a version, as ``set_parameters`` reads nothing else. The policy's are brought up as they load."""
    parameters = dict(parameters)
    if "_memory" in parameters:
        parameters["_parts"] = format_1.parts_state(parameters.pop("_memory"))
    if format_2.is_parts_state(parameters.get("_parts", {})):
        parameters["_parts"] = format_2.parts_state(parameters["_parts"])
    return parameters
