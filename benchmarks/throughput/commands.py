"""Measures the bulk commands. Each function generates its input at `scale`, and yields its measurements."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from sqlalchemy import select

from benchmarks.throughput.inputs import ENROLMENT_SEQUENCE_COUNT, InputGenerator, get_account_id
from benchmarks.throughput.resource_usage import JobMeasurement, ProcessProfiler
from ivrasv.store import schema
from ivrasv.store.settings import StoreSettings
from ivrasv.store.store import Store

BASE_ACCOUNT_COUNT = 30
CLAIMS_PER_ANSWER = 10
CALLS_PER_ACCOUNT = 200
MIN_ENROLLED_FRACTION = 0.9


def measure_segment(
    inputs: InputGenerator, profiler: ProcessProfiler, scale: int
) -> Iterator[JobMeasurement]:
    for name, item_count, item_name, rows in (
        ("`segment`, five digits per file", 240 * scale, "files", inputs.generate_sequences(20 * scale)),
        ("`segment`, one digit per file", 1000 * scale, "files", inputs.generate_words(1000 * scale)),
        (
            "`segment`, one 48 kHz stereo file",
            60 * scale,
            "seconds",
            [inputs.generate_long_recording(60 * scale)],
        ),
    ):
        list_path = inputs.write_list("recordings.csv", rows)
        yield profiler.measure_job(name, item_count, item_name, "segment", list_path, "--out", "tokens.csv")


def measure_score(inputs: InputGenerator, profiler: ProcessProfiler, scale: int) -> Iterator[JobMeasurement]:
    speaker_count = 10 * scale
    enrolment_path = inputs.write_list(
        "enrol.csv", inputs.generate_sequences(speaker_count, stop=ENROLMENT_SEQUENCE_COUNT)
    )
    answers = inputs.generate_sequences(speaker_count, start=ENROLMENT_SEQUENCE_COUNT)
    answers_per_speaker = len(answers) // speaker_count
    trials = [
        answer._replace(speaker=get_account_id((index // answers_per_speaker + offset) % speaker_count))
        for index, answer in enumerate(answers)
        for offset in range(CLAIMS_PER_ANSWER)
    ]
    command = (
        "score",
        enrolment_path,
        inputs.write_list("trials.csv", trials, "claimed"),
        "--out",
        "scores.csv",
    )
    name = f"`score`, {len(trials) // speaker_count} trials per speaker"
    yield profiler.measure_job(name, len(trials), "trials", *command)

    inputs.write_list("enrol.csv", inputs.generate_sequences(1, stop=ENROLMENT_SEQUENCE_COUNT))
    inputs.write_list("trials.csv", [inputs.generate_long_recording(60 * scale)], "claimed")
    yield profiler.measure_job("`score`, one 48 kHz stereo file", 60 * scale, "seconds", *command)


def measure_evaluate(
    inputs: InputGenerator, profiler: ProcessProfiler, scale: int
) -> Iterator[JobMeasurement]:
    corpus_path = inputs.write_list("recordings.csv", inputs.generate_sequences(10 * scale))
    yield profiler.measure_job("`evaluate`, a corpus", 10 * scale, "speakers", "evaluate", corpus_path)
    trial_count = 30_000 * scale
    scores_path = inputs.write_scores(trial_count)
    yield profiler.measure_job("`evaluate`, a scores file", trial_count, "trials", "evaluate", scores_path)


def measure_train(inputs: InputGenerator, profiler: ProcessProfiler, scale: int) -> Iterator[JobMeasurement]:
    """Train a segmenter, a background and a calibration. A network's training time is a user's choice."""
    rows = inputs.generate_sequences(12 * scale, stop=6)
    command = "train", "language", inputs.write_list("recordings.csv", rows), "--out", f"pack-{scale}"
    options = "--units", "digits", "--recipe", "default"
    yield profiler.measure_job("`train language`, one recipe", len(rows), "files", *command, *options)


def measure_enrol(inputs: InputGenerator, profiler: ProcessProfiler, scale: int) -> Iterator[JobMeasurement]:
    yield _enrol_accounts(inputs, profiler, scale, inputs.directory / f"store-{scale}")


def measure_backup(inputs: InputGenerator, profiler: ProcessProfiler, scale: int) -> Iterator[JobMeasurement]:
    data_directory = inputs.directory / f"store-with-calls-{scale}"
    shutil.copytree(get_enrolled_store(inputs, profiler, scale), data_directory)
    account_count = BASE_ACCOUNT_COUNT * scale
    _add_calls(data_directory, CALLS_PER_ACCOUNT * account_count)
    key_name, backup_name = f"key-{scale}", f"backup-{scale}"
    profiler.run_command("save-key", key_name, "--data", data_directory)
    name = f"`backup`, {CALLS_PER_ACCOUNT} calls per account"
    yield profiler.measure_job(
        name, account_count, "accounts", "backup", backup_name, "--data", data_directory
    )
    command = "restore", backup_name, "--key", key_name, "--no-erasures", "--data", f"restored-{scale}"
    yield profiler.measure_job("`restore` of that backup", account_count, "accounts", *command)


def get_enrolled_store(inputs: InputGenerator, profiler: ProcessProfiler, scale: int) -> Path:
    """Return the data directory that `measure_enrol` created, creating it if necessary."""
    data_directory = inputs.directory / f"store-{scale}"
    if not data_directory.exists():
        _enrol_accounts(inputs, profiler, scale, data_directory)
    return data_directory


def list_enrolled_accounts(profiler: ProcessProfiler, data_directory: Path) -> list[str]:
    accounts = json.loads(profiler.run_command("accounts", "list", "--json", "--data", data_directory))
    return [account["id"] for account in accounts if account["status"] == "enrolled"]


def _enrol_accounts(
    inputs: InputGenerator, profiler: ProcessProfiler, scale: int, data_directory: Path
) -> JobMeasurement:
    account_count = BASE_ACCOUNT_COUNT * scale
    list_path = inputs.write_list(
        "accounts.csv", inputs.generate_sequences(account_count, stop=ENROLMENT_SEQUENCE_COUNT)
    )
    command = "enrol", list_path, "--consent", "A benchmark", "--replace", "--data", data_directory
    # As in a real list, a few rows fail the checks, which makes the exit status non-zero.
    job = profiler.measure_job(
        "`enrol`", account_count, "speakers", *command, allowed_failure=r"Enrolled \d+ of"
    )
    enrolled_count = len(list_enrolled_accounts(profiler, data_directory))
    if enrolled_count < MIN_ENROLLED_FRACTION * account_count:
        raise SystemExit(f"Only {enrolled_count} of {account_count} speakers enrolled. Use clearer --voices.")
    return job


def _add_calls(data_directory: Path, call_count: int) -> None:
    """Insert copies of one call record. They cannot be decrypted, which a backup does not require."""
    with closing(Store(data_directory, StoreSettings())) as store, store.write_transaction() as transaction:
        record = dict(transaction.connection.execute(select(schema.calls).limit(1)).mappings().one())
        copies = [
            record | {"id": uuid.uuid4().hex, "started_at": record["started_at"] - age_seconds}
            for age_seconds in range(call_count)
        ]
        transaction.connection.execute(schema.calls.insert(), copies)
