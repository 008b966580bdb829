import numpy as np
from numpy.typing import ArrayLike, NDArray

class Graph:
    state_count: int
    column_count: int
    def __init__(
        self,
        columns: ArrayLike,
        self_loop_weights: ArrayLike,
        step_weights: ArrayLike,
        initial_weights: ArrayLike,
        final_weights: ArrayLike,
        jump_sources: ArrayLike = (),
        jump_targets: ArrayLike = (),
        jump_weights: ArrayLike = (),
    ) -> None: ...

class Viterbi:
    frame_count: int
    def __init__(self, graph: Graph, trace: bool = True) -> None: ...
    def feed(self, scores: NDArray[np.float32]) -> None: ...
    def get_final_scores(self) -> NDArray[np.float64]: ...
    def get_best_state(self, final: bool = True) -> tuple[float, int]: ...
    def trace_path(self, state: int) -> NDArray[np.int32]: ...
    def trace_segments[Label](
        self, state: int, labels: list[Label | None]
    ) -> list[tuple[Label, int, int]]: ...

def forward_backward(
    graph: Graph, scores: NDArray[np.float32]
) -> tuple[float, NDArray[np.float32], NDArray[np.float64]]: ...
