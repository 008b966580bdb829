"""Populates a store with accounts that never call."""

from collections.abc import Sequence

from benchmarks.enrolment_cost import add_placeholder_accounts
from ivrasv.loadtest.environment import LoadTestEnvironment
from ivrasv.loadtest.speakers import SimulatedSpeaker
from ivrasv.softphone.voice import RecordedVoice
from ivrasv.store.accounts import hash_account_id
from ivrasv.voice.cohort import MAX_COHORT_SIZE

_FIRST_SPEAKER_INDEX = 1_000_000  # above the index of any speaker who calls


def add_idle_accounts(
    environment: LoadTestEnvironment, voices: Sequence[RecordedVoice], account_count: int
) -> None:
    """Enrol the accounts that belong to the cohort, and give the others placeholder models."""
    store = environment.service.store
    with store.read_transaction() as transaction:
        indices_by_subject = {
            hash_account_id(transaction, SimulatedSpeaker.get_account_id(index)): index
            for index in range(_FIRST_SPEAKER_INDEX, _FIRST_SPEAKER_INDEX + account_count)
        }
    subjects = sorted(indices_by_subject)
    for subject in subjects[:MAX_COHORT_SIZE]:
        environment.enrol_speaker(SimulatedSpeaker(voices, indices_by_subject[subject]))
    with store.write_transaction() as transaction:
        add_placeholder_accounts(transaction, subjects[MAX_COHORT_SIZE:])
