"""Running statistics, and the standardization that follows them."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_crpn.migrations.policies import opens_older_standardizers
from sb3_crpn.policies.shapes import flat_size, is_image, part, parts_of

OBSERVATION_CLIP = 10.0
NO_CLIP = 1e30
MERGED_NUMBERS = 2**20  # at once
FOCUS = 3.0  # deviations of the recent samples, within which the statistics stay
RESOLUTION = 1e-6  # of a float32, relative to its size: a smaller deviation is rounding


class Moments(nn.Module):
    """Running mean and standard deviation, 0 and 1 until the first update."""

    count: th.Tensor
    mean: th.Tensor
    std: th.Tensor

    def __init__(self, shape: tuple[int, ...]):
        super().__init__()
        self.register_buffer("count", th.zeros(()))
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("std", th.ones(shape))

    def update(self, samples: th.Tensor, min_share: float = 0.0) -> None:
        """Merge ``samples`` in, with the weight of their count or ``min_share``, whichever is more."""
        self.count.clamp_(min=0).add_(len(samples))
        share = max(len(samples) / float(self.count), min_share)
        samples = samples.cpu().double()
        mean, old_mean = samples.mean(0), self.mean.cpu().double()
        variance = share * (samples - mean).square().mean(0) + (1 - share) * self.std.cpu().double() ** 2
        self.std.copy_((variance + share * (1 - share) * (mean - old_mean) ** 2).sqrt().float())
        self.mean.copy_(old_mean.lerp(mean, share).float())

    def forget(self) -> None:
        """Whatever is scaled by these moments is zero until the next update."""
        for buffer in (self.count, self.mean, self.std):
            buffer.zero_()


class Units(NamedTuple):
    shift: th.Tensor
    scale: th.Tensor
    clip: th.Tensor


class Narrowing(NamedTuple):
    """A move of the units of some flat features: the old ones are ``shift`` plus ``factor`` times the new."""

    factor: th.Tensor
    shift: th.Tensor

    def absorb(self, weight: th.Tensor, bias: th.Tensor) -> None:
        """Change a linear layer that reads those features, so that it gives what it gave before."""
        bias.addmv_(weight, self.shift)
        weight *= self.factor


def _standardize(shift: np.ndarray, scale: np.ndarray, clip: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum((x - shift) / scale, -clip), clip)


@opens_older_standardizers
class Standardizer(Moments):
    """
    Standardizes by the units in force, at first the identity. They move towards the statistics only when told to.

    :ivar whole: 1 for the features that stay as they are, since they may be ids or one-hot
    """

    shift: th.Tensor
    scale: th.Tensor
    clip: th.Tensor
    whole: th.Tensor

    def __init__(self, shape: tuple[int, ...]):
        super().__init__(shape)
        self.register_buffer("shift", th.zeros(shape))
        self.register_buffer("scale", th.ones(shape))
        self.register_buffer("clip", th.full(shape, NO_CLIP))
        self.register_buffer("whole", th.zeros(shape))

    def forward(self, x: th.Tensor) -> th.Tensor:
        centered = x.to(self.shift.dtype) - self.shift
        return centered.div_(self.scale).clamp_(-self.clip, self.clip)  # in place, since a batch can be large

    def for_arrays(self) -> Callable[[np.ndarray], np.ndarray]:
        return partial(_standardize, *(buffer.numpy() for buffer in self.units()))

    def observe(self, samples: th.Tensor, keep_whole: bool) -> None:
        """Merge ``samples`` in, less what lies far beyond both their own bulk and all that came before."""
        array, spared = samples.cpu().numpy(), math.ceil(len(samples) / 100) * (len(samples) > 3)
        array = array if array.dtype.kind == "f" and array.itemsize >= 4 else array.astype(np.float64)
        candidates = self.whole > 0.5 if self.count >= 1 else th.ones_like(self.whole)
        raw = (array == array.round() if keep_whole else (array == 0) | (array == 1)).all(0)
        self.whole.copy_(candidates * th.as_tensor(raw, device=self.whole.device))
        by_feature = np.moveaxis(array, 0, -1).copy()  # sorting is several times as fast along the last axis
        by_feature.sort()
        low, high = by_feature[..., spared], by_feature[..., -1 - spared]
        reach = np.maximum(3 * (high - low), OBSERVATION_CLIP * self.std.cpu().numpy() * bool(self.count))
        reach = np.where(reach > 0, reach, np.inf)  # nothing yet says what is usual for this feature
        self.update(th.from_numpy(array.clip(low - reach, high + reach)))

    def focus(self, recent: th.Tensor) -> None:
        """Keep the statistics near those of ``recent``, or one runaway episode would set them for good."""
        mean = recent.mean(0)
        std = (recent - mean).square_().mean(0).sqrt_().to(self.std)
        mean, reach = mean.to(self.mean), FOCUS * std
        varies = std > 10 * RESOLUTION * mean.abs()
        self.mean.copy_(th.where(varies, self.mean.clamp(mean - reach, mean + reach), self.mean))
        self.std.copy_(th.where(varies, self.std.minimum(reach), self.std))

    def units(self) -> Units:
        return Units(self.shift.clone(), self.scale.clone(), self.clip.clone())

    def restore(self, units: Units) -> None:
        for buffer, value in zip((self.shift, self.scale, self.clip), units, strict=True):
            buffer.copy_(value)

    def move(self, start: Units, share: float) -> None:
        """Put in force the units that lie ``share`` of the way from ``start`` to the statistics."""
        if not self.count:
            return
        scale = th.where(self.std > RESOLUTION * self.mean.abs(), self.std, (RESOLUTION * self.mean.abs()).clamp(min=1.0))
        whole = self.whole > 0.5
        self.shift.copy_(start.shift.lerp(th.where(whole, 0.0, self.mean), share))
        self.scale.copy_(start.scale ** (1 - share) * th.where(whole, 1.0, scale) ** share)
        self.clip.copy_(1 / ((1 - share) / start.clip + share / th.where(whole, NO_CLIP, OBSERVATION_CLIP)))


class Standardizers(nn.ModuleList):
    """One for each Box in an observation, except images unless they are to be read ``flat``."""

    def __init__(self, space: spaces.Space, flat: bool = False):
        boxes = {key: each for key, each in parts_of(space).items() if isinstance(each, spaces.Box)}
        boxes = {key: each for key, each in boxes.items() if flat or not is_image(each)}
        super().__init__(Standardizer(box.shape) for box in boxes.values())
        self.keys = list(boxes)

    def by_key(self) -> dict[str | None, Any]:
        return dict(zip(self.keys, self, strict=True))

    def observe(self, obs: Any, keep_whole: bool) -> None:
        """Merge a batch into the statistics. Features that have only been 0 or 1 stay raw, or with ``keep_whole`` whole."""
        for standardizer, samples in self._samples(obs):
            for chunk in samples.split(max(MERGED_NUMBERS // samples[0].numel(), 1)):
                standardizer.observe(chunk, keep_whole)

    def focus(self, recent: Any) -> None:
        for standardizer, samples in self._samples(recent):
            standardizer.focus(samples.float())

    def narrow(self, space: spaces.Space) -> Narrowing:
        """
        The part of a ``move`` that the next layer is to absorb: all but a wider scale. Absorbed, that would leave weights
        that were fitted to a nearly still system to saturate once it moves.
        """
        found, standardizers, device = [], self.by_key(), next(self.buffers()).device
        for key, part_space in parts_of(space).items():
            if (each := standardizers.get(key)) is None:
                found.append(th.tensor([[1.0], [0.0]], device=device).expand(2, flat_size(part_space)))
                continue
            each.move(old := each.units(), 1.0)
            # Counted in the old, narrower units, the whole shift would leave the layer with a huge bias
            shift = old.shift.lerp(each.shift, (old.scale / each.scale).clamp(max=1))
            each.restore(Units(shift, each.scale.minimum(old.scale), old.clip))
            found.append((th.stack([each.scale, each.shift - old.shift]) / old.scale).flatten(1))
        return Narrowing(*th.cat(found, 1))

    def _samples(self, obs: Any) -> Iterator[tuple[Any, th.Tensor]]:
        for key, standardizer in self.by_key().items():
            yield standardizer, th.as_tensor(part(obs, key), device="cpu")

    def forward(self, obs: Any) -> Any:
        for key, standardizer in self.by_key().items():
            obs = standardizer(obs) if key is None else {**obs, key: standardizer(obs[key])}
        return obs
