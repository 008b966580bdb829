"""Fixtures for tests that place calls to an in-process daemon."""

import asyncio
import shutil

import pytest

from ivrasv.softphone.voice import RecordedVoice
from tests.support.call_harness import run_daemon
from tests.support.seeding import seed_random, seed_store_keys


@pytest.fixture(scope="session")
def enrolled_data_template(tmp_path_factory):
    async def enrol_john():
        async with run_daemon(data_directory) as harness:
            transcript = await harness.enrol_voice("1001", RecordedVoice.load_bundled("john"))
        assert transcript.outcome.result == "enrolled"

    data_directory = tmp_path_factory.mktemp("enrolled") / "data"
    with seed_random(), seed_store_keys("enrolled"):
        asyncio.run(enrol_john())
    return data_directory


@pytest.fixture
def enrolled_data_directory(enrolled_data_template, tmp_path):
    """A data directory in which the voice `john` is enrolled as account 1001."""
    return shutil.copytree(enrolled_data_template, tmp_path / "data")


@pytest.fixture
async def call_harness(enrolled_data_directory):
    async with run_daemon(enrolled_data_directory) as harness:
        yield harness


@pytest.fixture
def john_voice():
    """The recordings of `john` that the enrolment did not use."""
    return RecordedVoice.load_bundled("john").skip_enrolment_recordings()
