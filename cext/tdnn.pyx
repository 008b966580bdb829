# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""Streaming inference for a causal time-delay neural network (TDNN)."""

from cpython.ref cimport PyObject
from libc.string cimport memcpy

include "int16.pxi"

cdef enum:
    TAP_COUNT = 3
    BATCH_ROWS = 32
    MAX_LAYERS = 32


cdef class TdnnLayer(Int16Matrix):
    """Computes y[t] = max(0, (x[t - 2 d], x[t - d], x[t]) W + b), where d is the dilation.

    `weights` has shape (3 * inputs, outputs). If inputs and outputs are equal, x[t] is added as a residual.
    """

    cdef readonly int dilation, input_size

    def __init__(self, weights, bias, int dilation):
        if len(weights) % TAP_COUNT:
            raise ValueError(f"the row count of weights must be a multiple of {TAP_COUNT}, got {len(weights)}")
        if dilation < 1:
            raise ValueError(f"dilation must be positive, got {dilation}")
        super().__init__(weights.reshape(TAP_COUNT, -1, weights.shape[1]), bias)
        self.dilation = dilation
        self.input_size = len(weights) // TAP_COUNT

    cdef float *forward(
        self, float *history, long row_count, float *y, float *x, short *quantised, float *sums
    ) noexcept nogil:
        """Replace the input rows in `y` with the outputs, and update `history`. Return the next layer's history.

        `x`, `quantised` and `sums` are scratch buffers.
        """
        cdef long t, i, size = self.input_size, output_count = self.output_count
        cdef long history_size = (TAP_COUNT - 1) * self.dilation * size
        cdef long tap_size = 2 * self.matrix.pair_count
        cdef long tap_distance = self.dilation * size
        cdef const short *rows[BATCH_ROWS]
        cdef float scales[BATCH_ROWS]
        cdef float energy
        memcpy(x, history, history_size * sizeof(float))
        memcpy(x + history_size, y, row_count * size * sizeof(float))
        memcpy(history, x + row_count * size, history_size * sizeof(float))
        rows[0], scales[0] = NULL, 0
        # Each row has its own quantisation scale, so its result does not depend on the batch.
        for t in range(row_count):
            rows[t] = quantised + t * TAP_COUNT * tap_size
            energy = 1e-30
            for i in range(TAP_COUNT):
                energy += simd.sum_squares(x + t * size + i * tap_distance, size)
            scales[t] = sqrtf(energy) / QUANTISED_NORM
            for i in range(TAP_COUNT):
                simd.quantise_int16(
                    x + t * size + i * tap_distance, size, 1 / scales[t], quantised + (t * TAP_COUNT + i) * tap_size
                )
        simd.multiply_int16(&self.matrix, rows, scales, row_count, tap_size, sums)
        for t in range(row_count):
            simd.apply_relu(sums + t * self.matrix.output_count, NULL, output_count, y + t * output_count)
        if output_count == size:
            for i in range(row_count * size):
                y[i] += x[history_size + i]
        return history + history_size


cdef class TdnnStream:
    """The state of the layers for one utterance. Each layer's history is initially zero."""

    cdef tuple layers
    cdef PyObject *layer_pointers[MAX_LAYERS]  # borrowed references, for use without the GIL
    cdef float[::1] histories
    cdef long input_size, output_size, max_row_size, max_history_rows

    def __init__(self, layers):
        cdef TdnnLayer layer
        cdef long history_size = 0
        self.layers = tuple(layers)
        if len(self.layers) > MAX_LAYERS:
            raise ValueError(f"expected at most {MAX_LAYERS} layers, got {len(self.layers)}")
        self.input_size = self.output_size = (<TdnnLayer?>self.layers[0]).input_size
        for i, layer in enumerate(self.layers):
            if layer is None or layer.input_size != self.output_size:
                raise ValueError(f"layer {i} must have {self.output_size} inputs, to match the previous layer")
            self.layer_pointers[i] = <PyObject *>layer
            self.output_size = layer.output_count
            self.max_row_size = max(self.max_row_size, TAP_COUNT * layer.input_size, layer.matrix.output_count)
            self.max_history_rows = max(self.max_history_rows, (TAP_COUNT - 1) * layer.dilation)
            history_size += (TAP_COUNT - 1) * layer.dilation * layer.input_size
        self.histories = np.zeros(history_size, np.float32)

    def feed(self, const float[:, ::1] rows):
        """Return the last layer's outputs for `rows`, with shape (rows, outputs)."""
        check_column_count("rows", rows.shape[1], self.input_size)
        result = np.empty((rows.shape[0], self.output_size), np.float32)
        cdef float[:, ::1] out = result
        cdef float[:, ::1] scratch = np.empty((4, (BATCH_ROWS + self.max_history_rows) * self.max_row_size), np.float32)
        cdef float *activations = &scratch[0, 0]
        cdef float *history
        cdef long first = 0, batch_size, i, layer_count = len(self.layers)
        with nogil:
            while first < rows.shape[0]:
                batch_size = min(<long>BATCH_ROWS, rows.shape[0] - first)
                history = &self.histories[0]
                memcpy(activations, &rows[first, 0], batch_size * self.input_size * sizeof(float))
                for i in range(layer_count):
                    history = (<TdnnLayer>self.layer_pointers[i]).forward(
                        history, batch_size, activations, &scratch[1, 0], <short *>&scratch[2, 0], &scratch[3, 0]
                    )
                memcpy(&out[first, 0], activations, batch_size * self.output_size * sizeof(float))
                first += batch_size
        return result
