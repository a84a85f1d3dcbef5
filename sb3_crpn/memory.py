"""What one update hands to the next."""

import torch as th


class Memory:
    """Named tensors, saved with the model. Entries are replaced and never changed in place, so a copy is a snapshot."""

    def __init__(self) -> None:
        self.entries: dict[str, th.Tensor] = {}

    def recall(self, name: str, default: th.Tensor) -> th.Tensor:
        """The entry, or ``default`` if there is none of its shape: parameters may have been frozen or thawed since."""
        entry = self.entries.get(name)
        return default if entry is None or entry.shape != default.shape else entry.to(default)

    def number(self, name: str, default: float) -> float:
        return float(self.entries.get(name, default))

    def keep_number(self, name: str, value: float) -> None:
        self.entries[name] = th.tensor(value, dtype=th.float64)

    def average(self, name: str, value: th.Tensor, decay: float) -> th.Tensor:
        """Fold ``value`` into an exponential moving average."""
        self.entries[name] = value.lerp(self.recall(name, default=value), decay)
        return self.entries[name]

    def state_dict(self) -> dict[str, th.Tensor]:
        return dict(self.entries)

    def load_state_dict(self, state_dict: dict[str, th.Tensor], strict: bool = True) -> None:
        self.entries = dict(state_dict)
