"""Populates a store with synthetic accounts and 89 days of synthetic calls, for the dashboard benchmark.

Every account has its own key, and every record is encrypted at its real size. Cohort members have real
speaker models. The other accounts have a placeholder model and no enrolment audio.
"""

import json
import random
import secrets
import time
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.enrolment_cost import PLACEHOLDER_BLOB, build_template_models
from ivrasv.common.limits import SECONDS_PER_DAY, SECONDS_PER_HOUR
from ivrasv.outcome import Reason, Result
from ivrasv.services.service import VerificationService
from ivrasv.store import accounts, call_counters, cohorts, enrolments, schema, speaker_models
from ivrasv.store.call_counters import BucketSize, CounterKind
from ivrasv.store.keys import AeadKey
from ivrasv.store.store import Transaction

FIRST_ACCOUNT_ID = 1_000_000
DAY_COUNT = 89
THRESHOLD = 4.0
BATCH_SIZE = 20_000
SHARD_COUNT = 8
# Each outcome's frequency per thousand calls, and the range of its scores.
OUTCOME_DISTRIBUTION = {
    (Result.ACCEPT, Reason.OK): (820, (THRESHOLD, 24)),
    (Result.ENROLLED, Reason.OK): (45, None),
    (Result.REJECT, Reason.WRONG_VOICE): (35, (-26, -4)),
    (Result.INCONCLUSIVE, Reason.HUNG_UP): (35, None),
    (Result.INCONCLUSIVE, Reason.UNSURE): (25, (-4, THRESHOLD)),
    (Result.INCONCLUSIVE, Reason.TOO_NOISY): (15, None),
    (Result.NOT_ENROLLED, Reason.NOT_ENROLLED): (12, None),
    (Result.REJECT, Reason.LOCKED): (9, None),
    (Result.REJECT, Reason.REPLAY): (2, None),
    (Result.ERROR, Reason.BAD_TICKET): (2, None),
}
TRAFFIC_BY_HOUR = (2, 1, 1, 1, 1, 2, 4, 8, 14, 19, 20, 18, 15, 16, 18, 17, 15, 12, 9, 7, 5, 4, 3, 2)
WEEKEND_DAYS = (2, 3)  # counted from the Unix epoch, which was a Thursday

type CallCounts = Counter[tuple[int, str, int, str, int]]
"""Keyed by the columns of the `tallies` table."""


class SyntheticAccount(NamedTuple):
    account_id: str
    subject: str
    key_id: int
    key: AeadKey


def populate_store(service: VerificationService, account_count: int, call_count: int) -> None:
    rng = random.Random(1)
    with service.store.write_transaction() as transaction:
        synthetic_accounts = _add_accounts(transaction, service, account_count, rng)
        _add_failures(transaction, synthetic_accounts, rng)
    _enrol_cohort(service)

    start_times = _sample_start_times(service.store.clock(), call_count, rng)
    call_data = {outcome: _make_call_data(*outcome, rng) for outcome in OUTCOME_DISTRIBUTION}
    outcome_weights = [frequency for frequency, _ in OUTCOME_DISTRIBUTION.values()]
    counts: CallCounts = Counter()
    for offset in range(0, call_count, BATCH_SIZE):
        batch_times = start_times[offset : offset + BATCH_SIZE]
        outcomes = rng.choices(list(OUTCOME_DISTRIBUTION), outcome_weights, k=len(batch_times))
        rows = [
            _make_call_row(
                start_time, outcome, call_data[outcome], rng.choice(synthetic_accounts), counts, rng
            )
            for start_time, outcome in zip(batch_times, outcomes, strict=True)
        ]
        with service.store.write_transaction() as transaction:
            transaction.connection.execute(schema.calls.insert(), rows)
    with service.store.write_transaction() as transaction:
        columns = schema.tallies.columns.keys()
        rows = [dict(zip(columns, (*key, count), strict=True)) for key, count in counts.items()]
        transaction.connection.execute(schema.tallies.insert(), rows)


def _sample_start_times(now: float, call_count: int, rng: random.Random) -> list[float]:
    current_hour = int(now // SECONDS_PER_HOUR)
    hours = range(current_hour - 24 * DAY_COUNT, current_hour + 1)
    weights = [TRAFFIC_BY_HOUR[hour % 24] * (0.5 if hour // 24 % 7 in WEEKEND_DAYS else 1) for hour in hours]
    hour_starts = [SECONDS_PER_HOUR * hour for hour in rng.choices(hours, weights, k=call_count)]
    return sorted(start + rng.random() * min(SECONDS_PER_HOUR, now - start) for start in hour_starts)


def _add_accounts(
    transaction: Transaction, service: VerificationService, account_count: int, rng: random.Random
) -> list[SyntheticAccount]:
    """Insert accounts, of which 10% are not enrolled and 0.5% are suspended."""
    context = service.verifiers.get_enrolment_context(None)
    synthetic_accounts, rows = [], []
    for account_id in map(str, range(FIRST_ACCOUNT_ID, FIRST_ACCOUNT_ID + account_count)):
        subject = accounts.hash_account_id(transaction, account_id)
        key_id, key = transaction.keys.create_key(transaction.connection)
        synthetic_accounts.append(SyntheticAccount(account_id, subject, key_id, key))
        is_enrolled = rng.random() > 0.1
        rows.append(
            {
                "subject": subject,
                "key_id": key_id,
                "sealed_id": key.seal(account_id.encode(), f"id {subject}"),
                "created_at": transaction.now - 100 * SECONDS_PER_DAY,
                "suspended": rng.random() < 0.005,
                **dict.fromkeys(("expired", "slow", "skip_voice"), False),
                "vocabulary": context.vocabulary if is_enrolled else None,
                "model_id": subject if is_enrolled else None,
                "used_at": transaction.now - rng.random() * 30 * SECONDS_PER_DAY if is_enrolled else None,
                "sealed_passwords": key.seal(json.dumps([list("40719")] * 20).encode(), "passwords"),
            }
        )
    transaction.connection.execute(schema.accounts.insert(), rows)
    model_row = {
        "generation": 0,
        "verifier_version": context.verifier.version,
        "created_at": transaction.now,
        "sealed": PLACEHOLDER_BLOB,
    }
    model_rows = [
        model_row | {"id": row["model_id"], "subject": row["subject"]} for row in rows if row["model_id"]
    ]
    transaction.connection.execute(schema.models.insert(), model_rows)
    return synthetic_accounts


def _add_failures(
    transaction: Transaction, synthetic_accounts: list[SyntheticAccount], rng: random.Random
) -> None:
    """Insert about one failure per account. 0.5% of accounts get the 20 that disable voice verification."""
    rows: list[dict[str, Any]] = [
        {
            "subject": account.subject,
            "call_id": "",
            "at": transaction.now - rng.random() * 29 * SECONDS_PER_DAY,
            "state": "failed",
        }
        for account in synthetic_accounts
        for _ in range(rng.choices((0, 1, 3, 6, 20), (600, 200, 150, 45, 5))[0])
    ]
    transaction.connection.execute(schema.failures.insert(), sorted(rows, key=lambda row: row["at"]))


def _enrol_cohort(service: VerificationService) -> None:
    context = service.verifiers.get_enrolment_context(None)
    template_models = build_template_models(service)
    with service.store.write_transaction() as transaction:
        for index, subject in enumerate(cohorts.get_cohort_members(transaction, context.vocabulary)):
            account = accounts.find_account_by_subject(transaction, subject)
            assert account
            consent = enrolments.Consent("", transaction.now, "Synthetic benchmark data.", "benchmark")
            enrolments.save_enrolment(transaction, account, enrolments.Mode.FIRST, consent, PLACEHOLDER_BLOB)
            model = replace(template_models[index % len(template_models)], id=subject)
            speaker_models.replace_models(transaction, account, context.verifier.version, model.to_bytes())
        cohorts.bump_version_if_affected(transaction, context.vocabulary, "")


def _make_call_data(result: Result, reason: Reason, rng: random.Random) -> dict[str, Any]:
    _, score_range = OUTCOME_DISTRIBUTION[result, reason]
    answer_count = {Result.ACCEPT: 1, Result.ENROLLED: 0, Result.ERROR: 0}.get(result, 3)
    answers = [
        {
            "text": (text := rng.sample("0123456789", 5)),
            "score": rng.uniform(*score_range) if score_range else None,
            "result": result,
            "reason": reason,
            "level_db": rng.gauss(-24, 3),
            "snr_db": rng.gauss(30, 4),
            "tokens": [
                {
                    "unit": unit,
                    "score": rng.gauss(0, 2),
                    "weight": 0.2,
                    "start": index / 2,
                    "end": index / 2 + 0.4,
                }
                for index, unit in enumerate(text if score_range else [])
            ],
        }
        for _ in range(answer_count)
    ]
    voiceprint = {"vocabulary": "en/digits", "version": "synthetic", "blob": secrets.token_urlsafe(384)}
    return {"peer": "192.0.2.10", "answers": answers, "prints": [voiceprint] * answer_count}


def _make_call_row(
    start_time: float,
    outcome: tuple[Result, Reason],
    call_data: dict[str, Any],
    account: SyntheticAccount,
    counts: CallCounts,
    rng: random.Random,
) -> dict[str, Any]:
    """Return a row for the `calls` table, and add the call to `counts` in a random shard."""
    result, reason = outcome
    _, score_range = OUTCOME_DISTRIBUTION[outcome]
    call_id = rng.randbytes(16).hex()
    verdict_ms = rng.lognormvariate(3.6, 0.5)
    score = rng.triangular(*score_range) if score_range else None

    counter_keys = {
        CounterKind.OUTCOME: f"{result} {reason}",
        CounterKind.DELAY: call_counters.get_latency_key(verdict_ms),
    }
    if score is not None:
        counter_keys[CounterKind.MARGIN] = call_counters.get_margin_key(score, THRESHOLD)
    shard = rng.randrange(SHARD_COUNT)
    for bucket_size in BucketSize:
        retention_seconds = call_counters.RETAINED_BUCKET_COUNT * bucket_size
        if bucket_size is BucketSize.DAY or start_time > time.time() - retention_seconds:
            bucket = int(start_time // bucket_size)
            counts.update((bucket_size.value, kind, bucket, key, shard) for kind, key in counter_keys.items())

    caller_id = f"+1202555{rng.randrange(100, 200):04}"
    plaintext = json.dumps(call_data | {"account": account.account_id, "caller": caller_id})
    media_stats = {"codec": "PCMU", "encrypted": False, "packets": 800, "lost": 1}
    return {
        "id": call_id,
        "started_at": start_time,
        "ended_at": start_time + 16,
        "purpose": "enrol" if result is Result.ENROLLED else "verify",
        "channel": "sip",
        "subject": account.subject,
        "result": result,
        "reason": reason,
        "score": score,
        "threshold": THRESHOLD if score_range else None,
        "label": "genuine" if result is Result.ACCEPT and rng.random() < 0.05 else None,
        "timings": json.dumps({"verdict_ms": verdict_ms, "call_s": 16, "line": media_stats}),
        "key_id": account.key_id,
        "sealed": account.key.seal(plaintext.encode(), f"call {call_id}"),
    }
