import pytest

from ivrasv.services.caller_ids import is_withheld


@pytest.mark.parametrize(
    "caller_id",
    [
        *("", "anonymous", "Private", "anonymous@192.0.2.1", "0", "+0000000000", "+19999999999"),
        *("+266696687", "266696687", "00266696687", "+266696687;user=phone"),
        *("+7378742833", "+17378742833", "+2562533", "+8656696", "+86282452253"),
    ],
)
def test_is_withheld_for_placeholder_is_true(caller_id):
    assert is_withheld(caller_id)


@pytest.mark.parametrize(
    "caller_id", ["201", "111", "+442079460123", "+12125550000", "+442666966871", "7@pbx"]
)
def test_is_withheld_for_number_is_false(caller_id):
    assert not is_withheld(caller_id)
