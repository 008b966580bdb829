"""A smoke test that keeps the fuzz targets working. run.py does the coverage-guided fuzzing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("target_name", TARGETS)
@given(data=st.data())
def test_target_with_mutated_seed_does_not_raise(target_name, data):
    target = TARGETS[target_name]
    seed = data.draw(st.sampled_from(target.seeds))
    offset = data.draw(st.integers(0, len(seed)))
    inserted_bytes = data.draw(st.binary(max_size=4))
    deleted_count = data.draw(st.integers(0, 8))

    target.function(seed[:offset] + inserted_bytes + seed[offset + deleted_count :])
