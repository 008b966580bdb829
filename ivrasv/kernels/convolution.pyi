from typing import Any

import numpy as np
from numpy.typing import NDArray

class Convolution:
    def __init__(
        self, weights: NDArray[Any], bias: NDArray[Any], strides: tuple[int, int] = ..., dilation: int = ...
    ) -> None: ...
    def __call__(
        self, inputs: NDArray[np.float32], shortcut: NDArray[np.float32] | None = None
    ) -> NDArray[np.float32]: ...
