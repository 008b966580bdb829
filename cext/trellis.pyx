# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""The Viterbi and forward-backward algorithms over a graph of emitting states. All weights are logarithms."""

from libc.math cimport INFINITY, exp, expf, log1pf

import numpy as np

cdef float LOG_ZERO = -INFINITY
cdef double MIN_POSTERIOR = 1e-9
cdef enum:
    MAX_STATES = 65535  # A back-pointer has 16 bits.
    INITIAL_CAPACITY_FRAMES = 128
    RESCALE_INTERVAL_FRAMES = 16
    LOG_ADD_BEAM = 16  # In single precision, a term this many nats below another adds nothing to it.


cdef class Graph:
    """An HMM state graph, in which state s emits column `columns[s]` of the scores.

    State s is entered from itself (`self_loop_weights[s]`), from state s - 1 (`step_weights[s]`) or by a
    jump. Speech graphs consist mostly of chains, so the first two are dense arrays and jumps are a list.
    """

    cdef const int[::1] columns, jump_sources, jump_targets
    cdef const float[::1] self_loop_weights, step_weights, initial_weights, final_weights, jump_weights
    cdef readonly int state_count, column_count

    def __init__(
        self, columns, self_loop_weights, step_weights, initial_weights, final_weights,
        jump_sources=(), jump_targets=(), jump_weights=(),
    ):
        self.columns = columns = np.array(columns, np.int32)
        self.jump_sources = jump_sources = np.array(jump_sources, np.int32)
        self.jump_targets = jump_targets = np.array(jump_targets, np.int32)
        self.self_loop_weights = np.array(self_loop_weights, np.float32)
        self.step_weights = np.array(step_weights, np.float32)
        self.initial_weights = np.array(initial_weights, np.float32)
        self.final_weights = np.array(final_weights, np.float32)
        self.jump_weights = np.array(jump_weights, np.float32)
        self.state_count = len(columns)
        if not 0 < self.state_count <= MAX_STATES:
            raise ValueError(f"expected 1 to {MAX_STATES} states, got {self.state_count}")
        for weights in (self_loop_weights, step_weights, initial_weights, final_weights):
            if len(weights) != self.state_count:
                raise ValueError(f"expected one weight for each of {self.state_count} states, got {len(weights)}")
        if not len(jump_sources) == len(jump_targets) == len(jump_weights):
            raise ValueError("jump_sources, jump_targets and jump_weights must have equal lengths")
        if columns.min() < 0:
            raise ValueError(f"column {columns.min()} is out of range")
        jump_states = np.concatenate((jump_sources, jump_targets))
        if jump_states.min(initial=0) < 0 or jump_states.max(initial=0) >= self.state_count:
            raise ValueError(f"a jump's state is out of range: expected 0 to {self.state_count - 1}")
        self.column_count = columns.max() + 1

    cdef check_scores(self, const float[:, ::1] scores):
        if scores.shape[1] < self.column_count:
            raise ValueError(f"scores must have at least {self.column_count} columns, got {scores.shape[1]}")

    cdef void apply_transitions(
        self, const float *previous, float *current, unsigned short *back_pointers
    ) noexcept nogil:
        """Set current[s] = max_r previous[r] + a(r, s), and back_pointers[s] to that r."""
        cdef long s, j, state_count = self.state_count
        cdef const float *self_loop_weights = &self.self_loop_weights[0]
        cdef const float *step_weights = &self.step_weights[0]
        cdef float loop_score, step_score, jump_score
        current[0] = previous[0] + self_loop_weights[0]
        back_pointers[0] = 0
        for s in range(1, state_count):
            loop_score = previous[s] + self_loop_weights[s]
            step_score = previous[s - 1] + step_weights[s]
            current[s] = step_score if step_score > loop_score else loop_score
            back_pointers[s] = s - (step_score > loop_score)
        for j in range(self.jump_weights.shape[0]):
            s = self.jump_targets[j]
            jump_score = previous[self.jump_sources[j]] + self.jump_weights[j]
            if jump_score > current[s]:
                current[s] = jump_score
                back_pointers[s] = self.jump_sources[j]


cdef class Viterbi:
    """An incremental Viterbi search. With `trace=False` it stores no back-pointers and gives only scores."""

    cdef Graph graph
    cdef float[:, ::1] path_scores  # shape (2, states), indexed by the parity of the frame
    cdef unsigned short[:, ::1] back_pointers
    cdef bint trace
    cdef double score_offset
    cdef readonly long frame_count

    def __init__(self, Graph graph not None, bint trace=True):
        self.graph = graph
        self.trace = trace
        self.path_scores = np.full((2, graph.state_count), LOG_ZERO, np.float32)
        self.back_pointers = np.empty((1, graph.state_count), np.uint16)

    def feed(self, const float[:, ::1] scores):
        """Advance the search by `scores`, which has shape (frames, columns)."""
        cdef Graph graph = self.graph
        graph.check_scores(scores)
        cdef long t, s, state_count = graph.state_count
        cdef long required_frames = self.frame_count + scores.shape[0]
        if self.trace and required_frames > self.back_pointers.shape[0]:
            capacity = max(required_frames, 2 * self.frame_count, INITIAL_CAPACITY_FRAMES)
            resized = np.empty((capacity, state_count), np.uint16)
            resized[: self.frame_count] = self.back_pointers[: self.frame_count]
            self.back_pointers = resized
        cdef const int *columns = &graph.columns[0]
        cdef const float *emissions
        cdef float *current
        with nogil:
            for t in range(scores.shape[0]):
                current = &self.path_scores[self.frame_count & 1, 0]
                emissions = &scores[t, 0]
                if self.frame_count:
                    graph.apply_transitions(
                        &self.path_scores[~self.frame_count & 1, 0], current,
                        &self.back_pointers[self.frame_count * self.trace, 0],
                    )
                else:
                    self.path_scores[0, :] = graph.initial_weights
                for s in range(state_count):
                    current[s] += emissions[columns[s]]
                self.frame_count += 1
                if self.frame_count % RESCALE_INTERVAL_FRAMES == 0:
                    self.score_offset += subtract_max(current, state_count)

    def get_final_scores(self):
        """Return the score of the best path that ends in each state, including the final weight."""
        result = np.empty(self.graph.state_count)
        cdef double[::1] out = result
        cdef long s
        for s in range(self.graph.state_count):
            out[s] = self.score_offset + self.path_scores[~self.frame_count & 1, s] + self.graph.final_weights[s]
        return result

    def get_best_state(self, bint final=True):
        """Return the best score and the first state that has it. Final weights are included if `final`."""
        cdef const float *path_scores = &self.path_scores[~self.frame_count & 1, 0]
        cdef double score, best_score = LOG_ZERO
        cdef long s, best_state = 0
        for s in range(self.graph.state_count):
            score = self.score_offset + path_scores[s] + (self.graph.final_weights[s] if final else 0)
            if score > best_score:
                best_score = score
                best_state = s
        return best_score, best_state

    def trace_path(self, long state):
        """Return the state at each frame of the best path that ends in `state`."""
        self.check_traceable(state)
        states = np.empty(self.frame_count, np.int32)
        cdef int[::1] out = states
        cdef long t
        for t in range(self.frame_count - 1, -1, -1):
            out[t] = state
            if t:
                state = self.back_pointers[t, state]
        return states

    def trace_segments(self, long state, list labels not None):
        """Return the best path that ends in `state` as (label, start, end) segments.

        A segment starts wherever the path enters a state whose label is not None.
        """
        self.check_traceable(state)
        if len(labels) != self.graph.state_count:
            raise ValueError(f"labels must have length {self.graph.state_count}, got {len(labels)}")
        cdef list segments = []
        cdef long t, previous_state, end = self.frame_count
        for t in range(self.frame_count - 1, -1, -1):
            previous_state = self.back_pointers[t, state] if t else -1
            if previous_state != state and labels[state] is not None:
                segments.append((labels[state], t, end))
                end = t
            state = previous_state
        segments.reverse()
        return segments

    cdef check_traceable(self, long state):
        if not self.trace:
            raise ValueError("a traceback requires trace=True")
        if not 0 <= state < self.graph.state_count:
            raise ValueError(f"state must be from 0 to {self.graph.state_count - 1}, got {state}")


cdef float subtract_max(float *scores, long state_count) noexcept nogil:
    """Subtract the maximum from `scores` and return it, so that long paths do not lose precision."""
    cdef float maximum = LOG_ZERO
    cdef long s
    for s in range(state_count):
        maximum = max(maximum, scores[s])
    if maximum == LOG_ZERO:
        return 0
    for s in range(state_count):
        scores[s] -= maximum
    return maximum


cdef inline float log_add(float a, float b) noexcept nogil:
    cdef float maximum = max(a, b)
    cdef float difference = min(a, b) - maximum
    return maximum + log1pf(expf(difference)) if difference > -LOG_ADD_BEAM else maximum


cdef double run_forward_pass(Graph graph, const float[:, ::1] scores, float[:, ::1] alpha) noexcept nogil:
    """Set alpha[t, s] = log P(frames 0 to t, state s), less a constant for each t. Return the constants' sum."""
    cdef long t, s, j
    cdef double offset = 0
    alpha[0, :] = graph.initial_weights
    for t in range(scores.shape[0]):
        if t:
            alpha[t, 0] = alpha[t - 1, 0] + graph.self_loop_weights[0]
            for s in range(1, graph.state_count):
                alpha[t, s] = log_add(
                    alpha[t - 1, s] + graph.self_loop_weights[s], alpha[t - 1, s - 1] + graph.step_weights[s]
                )
            for j in range(graph.jump_weights.shape[0]):
                s = graph.jump_targets[j]
                alpha[t, s] = log_add(alpha[t, s], alpha[t - 1, graph.jump_sources[j]] + graph.jump_weights[j])
        for s in range(graph.state_count):
            alpha[t, s] += scores[t, graph.columns[s]]
        offset += subtract_max(&alpha[t, 0], graph.state_count)
    return offset


cdef void run_backward_step(
    Graph graph, const float *alpha, const float *next_gamma, float *predicted, float *gamma, double *self_loop_counts
) noexcept nogil:
    """Set gamma[r] = sum_s next_gamma[s] P(r at t | s at t + 1, frames 0 to t).

    This smoothing form of the backward pass needs exponentials only for the few occupied states.
    `predicted` is a scratch buffer for log P(frames 0 to t, s at t + 1).
    """
    cdef long s, j, source
    cdef float self_loop_posterior
    for s in range(graph.state_count):
        gamma[s] = 0
        if next_gamma[s] > MIN_POSTERIOR:
            predicted[s] = log_add(
                alpha[s] + graph.self_loop_weights[s], alpha[s - 1] + graph.step_weights[s] if s else LOG_ZERO
            )
    for j in range(graph.jump_weights.shape[0]):
        s = graph.jump_targets[j]
        if next_gamma[s] > MIN_POSTERIOR:
            predicted[s] = log_add(predicted[s], alpha[graph.jump_sources[j]] + graph.jump_weights[j])
    for s in range(graph.state_count):
        if next_gamma[s] > MIN_POSTERIOR:
            self_loop_posterior = next_gamma[s] * expf(alpha[s] + graph.self_loop_weights[s] - predicted[s])
            gamma[s] += self_loop_posterior
            self_loop_counts[graph.columns[s]] += self_loop_posterior
            if s:
                gamma[s - 1] += next_gamma[s] * expf(alpha[s - 1] + graph.step_weights[s] - predicted[s])
    for j in range(graph.jump_weights.shape[0]):
        s = graph.jump_targets[j]
        if next_gamma[s] > MIN_POSTERIOR:
            source = graph.jump_sources[j]
            gamma[source] += next_gamma[s] * expf(alpha[source] + graph.jump_weights[j] - predicted[s])


def forward_backward(Graph graph not None, const float[:, ::1] scores):
    """Return log P(frames), the occupancy and the expected self-loop count of each column.

    The occupancy is P(column at t | frames), with shape (frames, columns). If no path exists, the
    log-likelihood is minus infinity and both arrays are zero.
    """
    graph.check_scores(scores)
    cdef long frame_count = scores.shape[0], last = frame_count - 1, t, s
    occupancy = np.zeros((frame_count, scores.shape[1]), np.float32)
    self_loop_counts = np.zeros(scores.shape[1])
    if not frame_count:
        return -INFINITY, occupancy, self_loop_counts
    cdef float[:, ::1] occupancy_view = occupancy
    cdef double[::1] count_view = self_loop_counts
    cdef float[:, ::1] alpha = np.empty((frame_count, graph.state_count), np.float32)
    # Rows 0 and 1 are indexed by the parity of the frame. Row 2 is a scratch buffer.
    cdef float[:, ::1] gamma = np.empty((3, graph.state_count), np.float32)
    cdef double offset
    cdef float final_score = LOG_ZERO
    with nogil:
        offset = run_forward_pass(graph, scores, alpha)
        for s in range(graph.state_count):
            final_score = log_add(final_score, alpha[last, s] + graph.final_weights[s])
        if final_score > LOG_ZERO:
            for s in range(graph.state_count):
                gamma[last & 1, s] = exp(alpha[last, s] + graph.final_weights[s] - final_score)
            for t in range(last, -1, -1):
                if t < last:
                    run_backward_step(
                        graph, &alpha[t, 0], &gamma[~t & 1, 0], &gamma[2, 0], &gamma[t & 1, 0], &count_view[0]
                    )
                for s in range(graph.state_count):
                    occupancy_view[t, graph.columns[s]] += gamma[t & 1, s]
    return offset + final_score, occupancy, self_loop_counts
