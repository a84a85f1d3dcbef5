"""What one update hands to the next."""

import torch as th


class Memory:
    """Named tensors, saved with the model. Entries are replaced and never changed in place, so a copy is a snapshot."""

    def __init__(self) -> None:
        self.entries: dict[str, th.Tensor] = {}

    def average(self, name: str, value: th.Tensor, decay: float) -> th.Tensor:
        """Fold ``value`` into an exponential moving average, which starts over if its shape has changed."""
        old = self.entries.get(name)
        self.entries[name] = value if old is None or old.shape != value.shape else value.lerp(old.to(value), decay)
        return self.entries[name]

    def state_dict(self) -> dict[str, th.Tensor]:
        return dict(self.entries)

    def load_state_dict(self, state_dict: dict[str, th.Tensor], strict: bool = True) -> None:
        self.entries = dict(state_dict)
