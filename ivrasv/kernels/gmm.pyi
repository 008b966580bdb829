import numpy as np
from numpy.typing import ArrayLike, NDArray

class DiagonalGmms:
    state_count: int
    component_count: int
    dimension_count: int
    def __init__(self, weights: ArrayLike, means: ArrayLike, variances: ArrayLike) -> None: ...
    def compute_log_likelihoods(self, frames: NDArray[np.float32]) -> NDArray[np.float32]: ...
    def accumulate(
        self, frames: NDArray[np.float32], occupancy: NDArray[np.float32], moments: NDArray[np.float64]
    ) -> None: ...
