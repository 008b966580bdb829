"""The ONNX operator Conv, with the batch normalisation, shortcut and ReLU that are fused into it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ivrasv.kernels.convolution import Convolution
from ivrasv.voice.inference.graph import Tensor
from ivrasv.voice.inference.operators import Operation


@dataclass(frozen=True, repr=False)
class ConvolutionLayer:
    """A 2-D convolution with "same" padding, for NCHW tensors whose batch size is 1."""

    weights: Tensor  # (height, width, input channels, output channels)
    bias: Tensor
    strides: tuple[int, int]
    dilations: tuple[int, int]

    @classmethod
    def from_onnx(
        cls,
        _input_name: str,
        weights: Tensor,
        bias: Tensor | None = None,
        /,
        *,
        auto_pad: str = "NOTSET",
        dilations: tuple[int, int] = (1, 1),
        group: int = 1,
        kernel_shape: tuple[int, ...] = (),
        pads: tuple[int, ...] = (0, 0, 0, 0),
        strides: tuple[int, int] = (1, 1),
    ) -> Self:
        """Take the inputs and attributes of a Conv node. Raise `ValueError` if they are unsupported."""
        kernel_shape = weights.shape[2:]
        if len(kernel_shape) != 2 or group != 1 or min(dilations) != 1:
            raise ValueError(
                "the operator Conv must be 2-D, with group 1 and at most one dilated axis, "
                f"got kernel_shape {kernel_shape}, group {group} and dilations {dilations}"
            )
        same_pads = 2 * tuple(size // 2 * step for size, step in zip(kernel_shape, dilations, strict=True))
        if auto_pad != "NOTSET" or pads != same_pads:
            raise ValueError(f"the operator Conv must have pads {same_pads}, got {pads} ({auto_pad})")
        bias = np.zeros(len(weights), np.float32) if bias is None else bias.copy()
        return cls(weights.transpose(2, 3, 1, 0), bias, strides, dilations)

    def scale_outputs(self, scale: Tensor, shift: Tensor) -> Self:
        return replace(self, weights=self.weights * scale, bias=self.bias * scale + shift)

    def compile_rectified(self) -> Operation:
        """Return a function that computes ReLU(Conv(x) + shortcut) on the integer kernel."""
        # The kernel dilates only its first axis, so a layer that dilates the width is transposed.
        first, second = (1, 0) if self.dilations[1] > 1 else (0, 1)
        kernel = Convolution(
            self.weights.transpose(first, second, 2, 3),
            self.bias,
            (self.strides[first], self.strides[second]),
            self.dilations[first],
        )
        kernel_axes, graph_axes = (first + 1, second + 1, 0), (2, first, second)

        def to_kernel_layout(x: Tensor) -> Tensor:
            # This is a view unless the graph has changed the memory layout.
            return np.ascontiguousarray(x.squeeze(0).transpose(kernel_axes))

        def convolve(x: Tensor, shortcut: Tensor | None = None) -> Tensor:
            result = kernel(to_kernel_layout(x), None if shortcut is None else to_kernel_layout(shortcut))
            return result.transpose(graph_axes)[None]

        return convolve

    def compile_linear(self) -> Operation:
        """Return a function that computes Conv(x) in floating point. The kernel always applies a ReLU."""
        if self.weights.shape[:2] != (1, 1):
            raise ValueError(
                "the operator Conv must be followed by Relu unless its kernel_shape is (1, 1), "
                f"got {self.weights.shape[:2]}"
            )
        matrix, bias, (height_stride, width_stride) = self.weights[0, 0].copy(), self.bias, self.strides

        def project(x: Tensor) -> Tensor:
            result: Tensor = x.transpose(0, 2, 3, 1)[:, ::height_stride, ::width_stride] @ matrix + bias
            return result.transpose(0, 3, 1, 2)

        return project
