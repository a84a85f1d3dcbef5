"""Reading an entry of a hyperparameter file as its author meant it."""

import re
from pathlib import Path
from typing import Any

import yaml

from sb3_crpn.algorithms import settings

ZOO_COUNTS = ("n_timesteps", "n_envs", "frame_stack")
ZOO_KEYS = (*ZOO_COUNTS, "normalize", "env_wrapper", "vec_env_wrapper", "callback", "env_kwargs", "monitor_kwargs")
FLAGS = dict(seed="--seed", device="--device", verbose="--verbose", tensorboard_log="--tensorboard-log", env="--env")
_WORDS = {"true": True, "false": False, "none": None}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def read(config: str, env_id: str, is_atari: bool) -> dict[str, Any]:
    """A YAML file's entries, whatever the locale."""
    with Path(config).open("rb") as file:
        _check_ids(content := yaml.safe_load(file), config, env_id, is_atari)
    return content


def _check_ids(content: Any, config: str, env_id: str, is_atari: bool) -> None:
    """The Zoo takes the default entry in silence, also where the task's own is there in another letter case."""
    if not isinstance(content, dict) or not isinstance(content.get(env_id, {}), dict):
        raise ValueError(f"{config} has no settings for {env_id}. Write '{env_id}:', and indent its keys below that.")
    ids = list(map(str, content))
    if env_id in ids:
        return
    for meant in (env_id, "atari" if is_atari else "default"):
        if typed := [name for name in ids if name.lower() == meant.lower() and meant not in ids]:
            raise ValueError(f"{config} has an entry {typed[0]!r}, but letter case matters. Write it as {meant!r}.")
    if is_atari and "atari" not in ids:
        raise ValueError(f"{config} has no entry {env_id!r}, and none named 'atari'. Add one of them.")


def _as_meant(value: Any) -> Any:
    """YAML leaves ``1e-5`` and ``None`` as text."""
    if isinstance(value, dict):
        return {key: _as_meant(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_as_meant, value))
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        return int(float(value)) if float(value).is_integer() else float(value)
    return _WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value


def parse(algorithm: type, entry: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The entry's values, and those among them that the Zoo's other commands read back from the run's config.yml."""
    for key in FLAGS.keys() & entry.keys():
        raise ValueError(f"The Zoo sets {key!r} from the command line. Remove that key, and pass {FLAGS[key]}.")
    settings.check_names(algorithm.__name__, entry, [*settings.argument_names(algorithm), *ZOO_KEYS])
    if not entry.get("policy") or str(entry["policy"]).endswith("."):
        raise ValueError(f"The key 'policy' must name a policy, such as MlpPolicy, but is {entry.get('policy')!r}.")
    shared = {key: _as_meant(entry[key]) for key in (*ZOO_COUNTS, "normalize", "policy_kwargs") if key in entry}
    shared |= {key: settings.COUNT(key, shared[key]) for key in ZOO_COUNTS if shared.get(key) is not None}
    if isinstance(policy_kwargs := shared.get("policy_kwargs"), dict):
        for key, value in policy_kwargs.items():
            if isinstance(value, str) and (key.endswith("_class") or key == "activation_fn"):
                raise ValueError(
                    f"policy_kwargs has the text {value!r} for {key!r}, which must be a class. Write all of policy_kwargs "
                    'as Python, in quotes: "dict(activation_fn=nn.ReLU)".'
                )
    if "n_envs" in shared:
        shared["n_envs"] = shared["n_envs"] or 1
    return entry | settings.parse(entry) | shared, shared
