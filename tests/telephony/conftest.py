import pytest

from tests.support.sip_harness import SipHarness


@pytest.fixture
def harness():
    return SipHarness()
