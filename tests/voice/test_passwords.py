import math
import subprocess
import sys
from collections import Counter
from itertools import combinations, pairwise, permutations
from random import Random
from string import ascii_lowercase, digits

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ivrasv.common.limits import PASSWORD_HISTORY_SIZE
from ivrasv.errors import InputError
from ivrasv.voice.confusion_matrix import UnitRanking
from ivrasv.voice.passwords import check_length, generate_enrolment_texts, generate_password, select_unit_sets

DESCENDING_RANKING = UnitRanking.from_merits({unit: 10.0 - int(unit) for unit in digits})


def make_ranking_strategy(units):
    merit_lists = st.lists(st.floats(-5, 50), min_size=len(units), max_size=len(units))
    return merit_lists.map(lambda merits: UnitRanking.from_merits(dict(zip(units, merits, strict=True))))


def is_length_valid(length, units):
    try:
        check_length(length, units)
    except InputError:
        return False
    return True


@given(
    st.tuples(make_ranking_strategy(digits), st.integers(5, 8))
    | st.tuples(make_ranking_strategy(ascii_lowercase), st.integers(3, 8))
)
def test_pool_without_recent_passwords_has_twelve_bits(ranking_and_length):
    ranking, length = ranking_and_length
    unit_sets = select_unit_sets(ranking, length)
    assert len({frozenset(units) for units in unit_sets}) == len(unit_sets)
    assert len(unit_sets) * math.factorial(length) - PASSWORD_HISTORY_SIZE >= 2**12


@given(make_ranking_strategy(digits))
def test_pool_contains_sets_of_highest_merit(ranking):
    merits = ranking.to_merits()
    included_sets = {frozenset(units) for units in select_unit_sets(ranking, 5)}
    excluded_sets = set(map(frozenset, combinations(digits, 5))) - included_sets
    min_included_merit = min(sum(map(merits.get, units)) for units in included_sets)
    max_excluded_merit = max(sum(map(merits.get, units)) for units in excluded_sets)
    assert min_included_merit >= max_excluded_merit - 1e-9


def test_passwords_favour_best_units_only_with_use_ranking():
    rng = Random(0)
    biased_counts, uniform_counts = (
        Counter(
            unit
            for _ in range(1000)
            for unit in generate_password(DESCENDING_RANKING, [], 5, use_ranking, rng)
        )
        for use_ranking in (True, False)
    )
    assert biased_counts["0"] > 750 > 150 > biased_counts["9"]
    assert all(430 < count < 570 for count in uniform_counts.values())


def test_recent_password_is_never_generated():
    best_set, *other_sets = select_unit_sets(DESCENDING_RANKING, 5)
    recent_passwords = [password for units in other_sets for password in permutations(units)]
    for _ in range(20):
        assert set(generate_password(DESCENDING_RANKING, recent_passwords, 5)) == set(best_set)


@pytest.mark.parametrize(("units", "min_length"), [(digits, 5), (ascii_lowercase, 3)])
def test_length_below_twelve_bits_is_rejected(units, min_length):
    assert [length for length in range(12) if is_length_valid(length, units)] == list(range(min_length, 9))


def test_password_for_too_few_enrolled_units_is_rejected():
    with pytest.raises(InputError, match="need 8 or more"):
        generate_password(UnitRanking.from_merits(dict.fromkeys("0123456", 1.0)), [], 5)


@given(st.sampled_from([digits, ascii_lowercase]), st.integers())
def test_enrolment_texts_contain_each_unit_three_times(units, seed):
    texts = generate_enrolment_texts(units, Random(seed))
    sequence = [unit for text in texts for unit in text]
    assert Counter(sequence) == dict.fromkeys(units, 3)
    assert all(4 <= len(text) <= 5 for text in texts)
    assert all(unit != next_unit for unit, next_unit in pairwise(sequence))


def test_unseeded_processes_generate_different_texts():
    script = "from ivrasv.voice import passwords; print(passwords.generate_enrolment_texts('0123456789'))"
    assert len({subprocess.check_output([sys.executable, "-c", script]) for _ in range(2)}) == 2
