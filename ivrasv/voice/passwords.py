"""Generates passwords that favour a speaker's best units, subject to a bound on min-entropy."""

import math
import secrets
from collections.abc import Collection, Sequence
from itertools import combinations, pairwise
from random import Random

from ivrasv.common.limits import MAX_PASSWORD_LENGTH, PASSWORD_HISTORY_SIZE
from ivrasv.errors import InputError
from ivrasv.speech.vocabulary import UnitSequence
from ivrasv.voice.confusion_matrix import UnitRanking

MIN_ENTROPY_BITS = 12
MIN_PASSWORD_LENGTH = 3
PASSWORD_LENGTHS = range(MIN_PASSWORD_LENGTH, MAX_PASSWORD_LENGTH + 1)
ENROLMENT_REPETITIONS = 3
ENROLMENT_TEXT_LENGTH = 5

# After the recent passwords are excluded, 2 ** MIN_ENTROPY_BITS equally likely ones remain.
_MIN_POOL_SIZE = 2**MIN_ENTROPY_BITS + PASSWORD_HISTORY_SIZE
# A long password has so many permutations that one set of units would fill the pool, and never vary.
_MIN_SET_COUNT = 8
_SYSTEM_RNG = secrets.SystemRandom()


def get_min_length(units: Sequence[str]) -> int:
    """Return the least length at which the pool is at most half of all passwords.

    The other half gives the ranking something to exclude. The result exceeds `MAX_PASSWORD_LENGTH` if
    there are too few `units` for any length.
    """
    return next(
        (length for length in PASSWORD_LENGTHS if math.perm(len(units), length) >= 2 * _MIN_POOL_SIZE),
        MAX_PASSWORD_LENGTH + 1,
    )


def check_length(length: int, units: Sequence[str]) -> None:
    """Raise `InputError` unless passwords of `length` distinct `units` meet the entropy bound."""
    max_length = min(MAX_PASSWORD_LENGTH, len(units))
    if not MIN_PASSWORD_LENGTH <= length <= max_length:
        raise InputError(f"A password must have {MIN_PASSWORD_LENGTH} to {max_length} units, got {length}.")
    if length < get_min_length(units):
        raise InputError(
            f"Passwords of {length} of these {len(units)} units are too easy to guess: "
            f"{MIN_ENTROPY_BITS} bits need {get_min_length(units)} or more."
        )


def check_coverage(enrolled_units: Collection[str], length: int) -> None:
    """Raise `InputError` if a speaker enrolled too few units for passwords of `length` to meet the bound."""
    if math.perm(len(enrolled_units), length) < _MIN_POOL_SIZE:
        min_unit_count = next(
            count for count in range(length, _MIN_POOL_SIZE) if math.perm(count, length) >= _MIN_POOL_SIZE
        )
        raise InputError(
            f"Only {len(enrolled_units)} different units were enrolled. "
            f"Passwords need {min_unit_count} or more."
        )


def can_omit_units(units: Sequence[str], omitted_count: int) -> bool:
    """Return whether a speaker without `omitted_count` of the `units` still supports every valid length."""
    lengths = range(get_min_length(units), min(MAX_PASSWORD_LENGTH, len(units)) + 1)
    return all(math.perm(len(units) - omitted_count, length) >= _MIN_POOL_SIZE for length in lengths)


def select_unit_sets(ranking: UnitRanking, length: int) -> list[UnitSequence]:
    """Return the fewest sets of distinct units whose permutations fill the pool, by highest total merit.

    A uniform draw from them has the highest expected merit that the min-entropy bound allows.
    """
    set_count = max(math.ceil(_MIN_POOL_SIZE / math.factorial(length)), _MIN_SET_COUNT)
    # A set with a unit ranked below this depth has less merit than `set_count` sets without that unit.
    depth = length + set_count - 1
    unit_sets = list(combinations(ranking.units[:depth], length))
    total_merits = list(map(sum, combinations(ranking.merits[:depth], length)))
    best_first = sorted(range(len(unit_sets)), key=total_merits.__getitem__, reverse=True)
    return [unit_sets[index] for index in best_first[:set_count]]


def generate_password(
    ranking: UnitRanking,
    recent_passwords: Sequence[UnitSequence],
    length: int,
    use_ranking: bool = True,
    rng: Random = _SYSTEM_RNG,
) -> UnitSequence:
    """Return a random password that is not in `recent_passwords`.

    The entropy bound holds if `recent_passwords` has at most `PASSWORD_HISTORY_SIZE` items.
    """
    check_coverage(ranking.units, length)
    unit_sets = select_unit_sets(ranking, length) if use_ranking else [ranking.units]
    excluded_passwords = set(map(tuple, recent_passwords))
    while True:
        password = tuple(rng.sample(rng.choice(unit_sets), length))
        if password not in excluded_passwords:
            return password


def generate_enrolment_texts(units: Sequence[str], rng: Random = _SYSTEM_RNG) -> list[UnitSequence]:
    """Return texts that contain each unit `ENROLMENT_REPETITIONS` times, shuffled, never twice in a row."""
    sequence: list[str] = []
    for _ in range(ENROLMENT_REPETITIONS):
        permutation = rng.sample(units, len(units))
        sequence += permutation[::-1] if sequence[-1:] == permutation[:1] else permutation
    text_count = math.ceil(len(sequence) / ENROLMENT_TEXT_LENGTH)
    boundaries = [len(sequence) * index // text_count for index in range(text_count + 1)]
    return [tuple(sequence[start:end]) for start, end in pairwise(boundaries)]
