from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

class PlayoutBuffer:
    def __init__(self, now: float) -> None: ...
    def get_position(self, now: float) -> int: ...
    def add(
        self,
        decoder: Callable[[bytes], NDArray[np.float32]],
        payload: bytes,
        sample_count: int,
        arrival_time: float,
        timestamp: int | None = None,
    ) -> None: ...
    def set_noise_level(self, dbov: int) -> None: ...
    def read_samples(self, now: float, more_pending: bool = False) -> NDArray[np.float32] | None: ...
