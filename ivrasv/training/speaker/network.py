"""The speaker encoder: log-mel frames in, one embedding per token out."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

EMBEDDING_SIZE = 192
_GATE_BOTTLENECK_SIZE = 32
# Log-mel energies have about this standard deviation after mean subtraction.
_INPUT_SCALE = 3


@dataclass(frozen=True)
class EncoderSize:
    """The channel count of each stage, and its number of residual blocks."""

    stem_channels: int
    fine_channels: int
    fine_blocks: int
    coarse_channels: int
    coarse_blocks: int
    temporal_channels: int
    pooled_channels: int


# The student is the network that ships. The teacher is too slow for calls, and only trains the student.
STUDENT_SIZE = EncoderSize(32, 48, 1, 64, 3, 320, 1024)
TEACHER_SIZE = EncoderSize(64, 96, 3, 160, 6, 512, 1536)


class ConvBatchNorm(nn.Module):
    """A convolution over (time, frequency), followed by batch normalisation.

    The weight is stored as a matrix, because the Muon optimiser accepts no other shape.
    """

    def __init__(
        self,
        input_channels: int,
        output_channels: int,
        kernel: tuple[int, int] = (3, 3),
        stride: tuple[int, int] = (1, 1),
        dilation: int = 1,
    ) -> None:
        super().__init__()
        self.weight_shape = (output_channels, *kernel, input_channels)
        self.stride, self.dilation = stride, (dilation, 1)
        self.padding = (kernel[0] // 2 * dilation, kernel[1] // 2)
        matrix = torch.empty(output_channels, input_channels * kernel[0] * kernel[1])
        self.matrix = nn.Parameter(nn.init.orthogonal_(matrix))
        self.norm = nn.BatchNorm2d(output_channels)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.matrix.view(self.weight_shape).permute(0, 3, 1, 2)
        y: Tensor = self.norm(functional.conv2d(x, weight, None, self.stride, self.padding, self.dilation))
        return y


class ResidualBlock(nn.Module):
    """Two convolutions and a shortcut, with a squeeze-and-excitation gate between them.

    The gate scales each (channel, band) pair from the whole answer's mean, which lets the block
    suppress the bands that noise or the handset has corrupted.
    """

    def __init__(self, channels: int, band_count: int, dilation: int = 1) -> None:
        super().__init__()
        is_temporal = band_count == 1
        self.first = ConvBatchNorm(channels, channels, (3, 1) if is_temporal else (3, 3), dilation=dilation)
        self.second = ConvBatchNorm(channels, channels, (1, 1) if is_temporal else (3, 3))
        nn.init.constant_(self.second.norm.weight, 0.3)
        self.gate_shape = (-1, 1, band_count, channels)
        self.gate = nn.Sequential(
            nn.Linear(channels * band_count, _GATE_BOTTLENECK_SIZE),
            nn.ReLU(),
            nn.Linear(_GATE_BOTTLENECK_SIZE, channels * band_count),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x).relu_()
        gains = self.gate(hidden.permute(0, 2, 3, 1).mean(1).flatten(1))
        y: Tensor = self.second(hidden * gains.reshape(self.gate_shape).permute(0, 3, 1, 2))
        return y.add_(x).relu_()


class SpeakerEncoder(nn.Module):
    """A residual network over the spectrogram, followed by dilated convolutions over time.

    A token's embedding is an attention-weighted mean over its frames, so an answer's embedding is a
    weighted mean of its tokens' embeddings. One network therefore scores both tokens and answers.
    """

    def __init__(self, band_count: int, size: EncoderSize = STUDENT_SIZE) -> None:
        super().__init__()
        self.spectral = nn.Sequential(
            ConvBatchNorm(2, size.stem_channels, (3, 5), stride=(2, 2)),
            nn.ReLU(inplace=True),
            ConvBatchNorm(size.stem_channels, size.fine_channels, stride=(1, 2)),
            nn.ReLU(inplace=True),
            *(ResidualBlock(size.fine_channels, band_count // 4) for _ in range(size.fine_blocks)),
            ConvBatchNorm(size.fine_channels, size.coarse_channels, stride=(2, 2)),
            nn.ReLU(inplace=True),
            *(ResidualBlock(size.coarse_channels, band_count // 8) for _ in range(size.coarse_blocks)),
        )
        self.flattened_channels = size.coarse_channels * band_count // 8
        self.temporal = nn.Sequential(
            ConvBatchNorm(self.flattened_channels, size.temporal_channels, (1, 1)),
            nn.ReLU(inplace=True),
            *(ResidualBlock(size.temporal_channels, 1, dilation) for dilation in (1, 2, 3)),
        )
        self.expansion = ConvBatchNorm(size.temporal_channels, size.pooled_channels, (1, 1))
        self.attention = nn.Linear(size.temporal_channels, 1)
        self.norm = nn.BatchNorm1d(size.pooled_channels)
        self.projection = nn.Linear(size.pooled_channels, EMBEDDING_SIZE, bias=False)

    def forward(self, frames: Tensor, membership: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embeddings (answers * tokens, EMBEDDING_SIZE) and each one's total attention weight.

        Args:
            frames: Log-mel energies, (answers, time, bands).
            membership: (answers, tokens, ceil(time / 2)), 1 where a pair of frames belongs to a token.
        """
        # The first plane is invariant to the channel's frequency response (CMN), the second only to its gain.
        mean_spectrum = frames.mean(1, keepdim=True)
        planes = torch.stack([frames - mean_spectrum, frames - mean_spectrum.mean(2, keepdim=True)], -1)
        spectral = self.spectral((planes / _INPUT_SCALE).permute(0, 3, 1, 2))
        flattened = spectral.permute(0, 2, 3, 1).reshape(frames.shape[0], -1, 1, self.flattened_channels)
        hidden = self.temporal(flattened.permute(0, 3, 1, 2))
        attention = self.attention(hidden.permute(0, 2, 3, 1)[:, :, 0]).sigmoid()
        frame_weights = membership[:, :, ::2] * attention.transpose(1, 2)
        token_weights = frame_weights.sum(2, keepdim=True) + 1e-4
        expanded = self.expansion(hidden).relu_().permute(0, 2, 3, 1)[:, :, 0]
        pooled = frame_weights @ expanded / token_weights
        return self.projection(self.norm(pooled.flatten(0, 1))), token_weights.flatten()
