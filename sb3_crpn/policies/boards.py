"""Features of pictures that are too small for SB3's NatureCNN. Saved policies name these classes."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticCnnPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from torch import nn

from sb3_crpn.migrations.policies import opens_older_boards
from sb3_crpn.policies.shapes import MIN_FRAME, flat_size, is_frame, is_image, parts_of

N_CHANNELS = 16
MAX_CELLS = 4096  # each costs 2,048 weights


@opens_older_boards
class BoardCNN(BaseFeaturesExtractor):
    """
    One 3 x 3 convolution and a layer, as for MinAtar (Young and Tian, 2019). The channels are the shorter end axis.
    Bytes may be small codes, which SB3 divides by 255 as it does a brightness, so their logarithms are channels too.
    """

    def __init__(self, observation_space: spaces.Box, features_dim: int = 128, normalized_image: bool = False):
        super().__init__(observation_space, features_dim)
        shape = observation_space.shape
        self.channels_last = len(shape) == 3 and shape[2] < shape[0]
        height, width = shape[:2] if self.channels_last else shape[-2:]
        self.shape = (flat_size(observation_space) // (height * width), height, width)
        self.convolution = nn.Conv2d(self.shape[0] * (1 + is_image_space(observation_space)), N_CHANNELS, 3, padding=1)
        self.linear = nn.Linear(N_CHANNELS * height * width, features_dim)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        boards = (observations.movedim(3, 1) if self.channels_last else observations).reshape(-1, *self.shape)
        if self.convolution.in_channels > self.shape[0]:
            boards = th.cat([boards, (255 * boards).abs().log1p() / 2], 1)
        return self.linear(self.convolution(boards).relu().flatten(1)).relu()


class FlatBoards(CombinedExtractor):
    """SB3's, which then takes small images as it takes any other Box."""

    def __init__(self, observation_space: spaces.Dict, **kwargs: Any):
        flat = {key: spaces.Box(0, 1, (flat_size(each),)) for key, each in observation_space.items() if _is_small_image(each)}
        super().__init__(spaces.Dict(list((observation_space.spaces | flat).items())), **kwargs)


def _is_small_image(space: spaces.Space) -> bool:
    return is_image(space) and not is_frame(space)


def check_board(policy_class: type, space: spaces.Space, policy_kwargs: dict[str, Any]) -> None:
    """Refuse a large picture that would be taken for a board."""
    if (extractor_for(policy_class, space) | policy_kwargs).get("features_extractor_class") is BoardCNN:
        shorter, longer = sorted(space.shape or ())[-2:]
        if shorter >= MIN_FRAME or shorter * longer > MAX_CELLS:
            raise ValueError(
                f"CnnPolicy cannot read pictures of shape {space.shape}. Large ones need a channel axis, as in (84, 84, 1), "
                f"and at least {MIN_FRAME} pixels a side. Use gymnasium.wrappers.ReshapeObservation or ResizeObservation, "
                "or pass your own features_extractor_class."
            )


def extractor_for(policy_class: type, space: spaces.Space) -> dict[str, Any]:
    """The policy's argument, where its own extractor would fail."""
    if issubclass(policy_class, ActorCriticCnnPolicy) and len(space.shape or ()) > 1 and not is_frame(space):
        return dict(features_extractor_class=BoardCNN)
    if issubclass(policy_class, MultiInputActorCriticPolicy) and any(map(_is_small_image, parts_of(space).values())):
        return dict(features_extractor_class=FlatBoards)
    return {}
