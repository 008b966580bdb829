from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

class TdnnLayer:
    dilation: int
    input_size: int
    def __init__(self, weights: NDArray[Any], bias: NDArray[Any], dilation: int) -> None: ...

class TdnnStream:
    def __init__(self, layers: Sequence[TdnnLayer]) -> None: ...
    def feed(self, rows: NDArray[np.float32]) -> NDArray[np.float32]: ...
