"""Decoding graphs: for a known text, for a fixed number of units, and for a free loop of units.

A step is one row of an acoustic model's scores, and covers `stride` frames.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ivrasv.errors import InputError
from ivrasv.kernels.trellis import Graph, Viterbi
from ivrasv.speech.hmm import Float64Array
from ivrasv.speech.vocabulary import UnitSequence

type Chain = Sequence[int]  # the score column of each state of a left-to-right HMM
type StateIndices = NDArray[np.int32]
type ChainLabel = tuple[str, int] | int  # (unit, pronunciation index), SILENCE or FILLER

# The first two score columns of every acoustic model.
SILENCE = 0
FILLER = 1  # any sound other than a unit or stationary background noise

MAX_TRELLIS_CELLS = 200_000_000  # states times steps, at two bytes each
_START = -1  # the non-emitting initial state


@dataclass(frozen=True)
class HmmTopology:
    """The chains and transition weights from which graphs are built. Costs are negative log weights."""

    chains: Mapping[str, Sequence[Chain]]  # for each unit, one chain per pronunciation
    log_self_loop: Float64Array  # shape (columns,)
    log_exit: Float64Array  # shape (columns,)
    filler_chain: Chain = ()
    filler_cost: float = 0.0
    unit_cost: float = 0.0  # the word insertion penalty
    restart_cost: float = 0.0


class UnitSpan(NamedTuple):
    """The steps of a path that are aligned to one unit. `variant` is the index of its pronunciation."""

    unit: str
    variant: int
    start: int
    end: int


@dataclass(frozen=True)
class Grammar:
    graph: Graph
    columns: StateIndices  # the score column of each state
    labels: list[ChainLabel | None]  # for each state, a label if it is the first of a chain

    def decode(self, scores: NDArray[np.float32]) -> BestPath:
        """Return the Viterbi path for `scores`, which has shape (steps, columns)."""
        if self.graph.state_count * len(scores) > MAX_TRELLIS_CELLS:
            raise InputError("the recording is too long for so many words. Cut it into shorter ones.")
        search = Viterbi(self.graph)
        search.feed(scores)
        return BestPath(self, search)


class BestPath:
    """The best path of a Viterbi search, which may end in any state unless `final` is set.

    Attributes:
        exists: False if there are too few steps for any path. `spans` is then empty.
        last_sound_end: The step at which the last unit or filler ends, or 0 if there is none.
    """

    def __init__(self, grammar: Grammar, search: Viterbi, final: bool = True) -> None:
        self._grammar = grammar
        self._search = search
        self.score, self._end_state = search.get_best_state(final)
        self.exists = self.score > -np.inf
        self.spans: list[UnitSpan] = []
        self.unit_steps = 0
        self.filler_steps = 0
        self.last_sound_end = 0
        if not self.exists:
            return
        for label, start, end in search.trace_segments(self._end_state, grammar.labels):
            if isinstance(label, tuple):
                self.spans.append(UnitSpan(*label, start, end))
                self.unit_steps += end - start
                self.last_sound_end = end
            elif label == FILLER:
                self.filler_steps += end - start
                self.last_sound_end = end

    def get_columns(self) -> StateIndices:
        """Return the score column of each step. The search must not have advanced since construction."""
        return self._grammar.columns.take(self._search.trace_path(self._end_state))


class _GraphBuilder:
    """Builds a graph from left to right.

    Each `add_` method connects new states to the states `predecessors`, and returns the states that the
    next part of the graph may follow.
    """

    def __init__(self, topology: HmmTopology) -> None:
        self._topology = topology
        self._columns: list[int] = []
        self._labels: list[ChainLabel | None] = []
        self._first_state_by_last: dict[int, int] = {}
        self._arc_sources: list[int] = []
        # Each group is (arc count, target, cost), and applies to that many consecutive `_arc_sources`.
        self._arc_groups: list[tuple[int, int, float]] = []

    def add_units(self, predecessors: Sequence[int], units: Sequence[str], cost: float = 0.0) -> list[int]:
        """Add every pronunciation of `units` in parallel."""
        return [
            self._add_chain(predecessors, (unit, variant), chain, cost + self._topology.unit_cost)
            for unit in units
            for variant, chain in enumerate(self._topology.chains[unit])
        ]

    def add_optional_pause(self, predecessors: Sequence[int]) -> list[int]:
        """Add an optional sequence of silence and fillers, in any order."""
        topology = self._topology
        silence = self._add_chain(predecessors, SILENCE, [SILENCE])
        if not topology.filler_chain:
            return [*predecessors, silence]
        filler = self._add_chain(
            [*predecessors, silence], FILLER, topology.filler_chain, topology.filler_cost
        )
        self._add_arcs([filler], silence, 0.0)
        return [*predecessors, silence, filler]

    def add_sequence(self, predecessors: list[int], slots: Sequence[Sequence[str]]) -> list[int]:
        """Add one unit from each of `slots` in order, each followed by an optional pause."""
        for units in slots:
            predecessors = self.add_optional_pause(self.add_units(predecessors, units))
        return predecessors

    def connect_to_units(self, predecessors: Sequence[int], last_states: Sequence[int]) -> None:
        """Add arcs from `predecessors` to the existing unit chains that end in `last_states`."""
        for last_state in last_states:
            self._add_arcs(predecessors, self._first_state_by_last[last_state], self._topology.unit_cost)

    def build(self, final_states: Sequence[int]) -> Grammar:
        columns = np.array(self._columns, np.int32)
        log_exit = self._topology.log_exit[columns]
        step_weights, initial_weights, final_weights = np.full((3, len(columns)), -np.inf)
        final_weights[[state for state in final_states if state != _START]] = 0
        step_weights[1:] = log_exit[:-1]
        step_weights[list(self._first_state_by_last.values())] = -np.inf

        arc_counts, group_targets, group_costs = zip(*self._arc_groups, strict=True)
        sources = np.array(self._arc_sources)
        targets = np.repeat(group_targets, arc_counts)
        costs = np.repeat(group_costs, arc_counts)
        is_initial = sources == _START
        initial_weights[targets[is_initial]] = -costs[is_initial]
        graph = Graph(
            columns,
            self._topology.log_self_loop[columns],
            step_weights,
            initial_weights,
            final_weights,
            jump_sources=sources[~is_initial],
            jump_targets=targets[~is_initial],
            jump_weights=(log_exit[sources] - costs)[~is_initial],
        )
        return Grammar(graph, columns, self._labels)

    def _add_arcs(self, sources: Sequence[int], target: int, cost: float) -> None:
        self._arc_sources += sources
        self._arc_groups.append((len(sources), target, cost))

    def _add_chain(
        self, predecessors: Sequence[int], label: ChainLabel, chain: Chain, cost: float = 0.0
    ) -> int:
        first_state = len(self._columns)
        last_state = first_state + len(chain) - 1
        self._columns += chain
        self._labels += [label] + [None] * (len(chain) - 1)
        self._first_state_by_last[last_state] = first_state
        self._add_arcs(predecessors, first_state, cost)
        return last_state


def build_sequence_grammar(topology: HmmTopology, slots: Sequence[Sequence[str]]) -> Grammar:
    """Return a grammar that accepts one unit from each of `slots`, in order."""
    builder = _GraphBuilder(topology)
    return builder.build(builder.add_sequence(builder.add_optional_pause([_START]), slots))


def build_password_grammar(topology: HmmTopology, text: UnitSequence) -> Grammar:
    """Return a grammar that accepts `text`, optionally after one false start.

    A false start is a proper prefix of `text`, optionally followed by one arbitrary unit.
    """
    builder = _GraphBuilder(topology)
    initial_states = builder.add_optional_pause([_START])
    prefix_ends = initial_states
    false_start_ends: list[int] = []
    for index, unit in enumerate(text[:-1]):
        cost = topology.restart_cost if index == 0 else 0
        prefix_ends = builder.add_optional_pause(builder.add_units(prefix_ends, [unit], cost))
        false_start_ends += prefix_ends
    if false_start_ends:
        wrong_unit_ends = builder.add_units(false_start_ends, list(topology.chains), topology.restart_cost)
        false_start_ends += builder.add_optional_pause(wrong_unit_ends)
    return builder.build(builder.add_sequence(initial_states + false_start_ends, [[unit] for unit in text]))


def build_loop_grammar(topology: HmmTopology) -> Grammar:
    """Return a grammar that accepts any number of units in any order."""
    builder = _GraphBuilder(topology)
    unit_ends = builder.add_units([], list(topology.chains))
    final_states = builder.add_optional_pause([_START, *unit_ends])
    builder.connect_to_units(final_states, unit_ends)
    return builder.build(final_states)
