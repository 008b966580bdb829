from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

BLOCK_SAMPLES: int

class DtmfFilterBank:
    def __init__(
        self,
        basis: NDArray[np.float32],
        digits: str,
        confirm_pair: Callable[[NDArray[np.float32], int], bool],
    ) -> None: ...
    @property
    def active_digit(self) -> str | None: ...
    def feed(self, samples: NDArray[np.float32]) -> str: ...
