from ivrasv.services import bulk_import
from ivrasv.store.enrolment_codes import EnrolmentAuthorisation
from ivrasv.store.enrolments import Mode


def make_rows(directory, speaker):
    """Return two rows of `speaker` whose audio file does not exist."""
    path = directory / "list.csv"
    path.write_text("audio,speaker,text\n" + f"missing.wav,{speaker},1 2 3\n" * 2)
    [rows] = bulk_import.read_rows_by_speaker(path).values()
    return rows


def get_enrolment_errors(service, rows):
    authorisation = EnrolmentAuthorisation(Mode.FIRST, "test")
    result = bulk_import.enrol_speaker(service, rows, authorisation, "Signed", None)
    assert not result.stored
    return [str(error) for error in result.errors]


def test_account_id_mangled_by_spreadsheet_is_rejected(open_service, tmp_path):
    service = open_service()
    for account_id in "0042", "+442079460123":
        service.accounts.add_account(account_id, actor="test")
    expected_messages = {
        "42": 'may be "0042"',
        "442079460123": 'may be "+442079460123"',
        "4.42079E+11": "saved as a number",
        "1.001": 'may be "1001"',
        "42.0": "saved as a number",
    }
    for cell, expected_message in expected_messages.items():
        messages = get_enrolment_errors(service, make_rows(tmp_path, cell))
        assert [expected_message in message for message in messages] == [True, True]
    service.accounts.add_account("42", actor="test")
    assert "missing.wav" in get_enrolment_errors(service, make_rows(tmp_path, "42"))[0]


def test_watchlist_rows_without_speaker_are_reported_individually(open_service, tmp_path):
    result = bulk_import.add_to_watchlist(open_service(), make_rows(tmp_path, ""), "test", None)
    assert [str(error).partition("list.csv, ")[2] for error in result.errors] == [
        f'line {line_number}: "speaker" is empty.' for line_number in (2, 3)
    ]


def test_totals_row_is_ignored_by_leading_zero_check(tmp_path):
    path = tmp_path / "list.csv"
    path.write_text("audio,speaker,text\na,1,70719\nb,1,58536\nTotal,,129255\n")
    assert list(bulk_import.read_rows_by_speaker(path)) == ["1", ""]
