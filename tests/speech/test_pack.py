import pytest

from ivrasv.errors import InputError
from ivrasv.speech.lexicon import read_lexicon
from ivrasv.speech.pack import LanguagePack

DIGITS = LanguagePack.load("en").get_vocabulary("digits")


def test_vocabulary_oh_depends_on_unit_set():
    assert DIGITS.parse("oh") == ("0",)
    assert LanguagePack.load("en").get_vocabulary("letters").parse("oh, Zed AB") == tuple("ozab")


def test_read_lexicon_cmudict_format_is_parsed(write_file):
    lexicon = read_lexicon(write_file(";;; note\nZERO  Z IH1 R OW0\nzero(2) Z IY1 R OW0 # rare\nma m a1\n"))
    assert lexicon == {"zero": (("Z", "IH", "R", "OW"), ("Z", "IY", "R", "OW")), "ma": (("m", "a1"),)}


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("format = 2", "later ivrasv"),
        ("format = ", "not TOML"),
        pytest.param("format = " + "[" * 5000, "not TOML", id="deep"),
        ('format = 1\n[units.digits]\n1 = ["un"]\n2 = ["Un"]', '"un" names both "1" and "2"'),
        ("format = 1\nunits = 3", "needs a table"),
        ("format = 1\n[units.digits]\n1 = []\n2 = []", 'no pronunciation of "2"'),
    ],
)
def test_pack_invalid_manifest_reports_cause(write_file, tmp_path, manifest, message):
    write_file(manifest, "pack.toml")
    write_file("1 W AH N", "lexicon.txt")
    with pytest.raises(InputError, match=message):
        LanguagePack.load(tmp_path)


def test_pack_decomposed_accents_match_composed_text(write_file, tmp_path):
    write_file('format = 1\n[units.digits]\n0 = ["ze\\u0301ro"]\n1 = ["un"]', "pack.toml")
    write_file("0 Z E R O\n1 U N", "lexicon.txt")
    assert LanguagePack.load(tmp_path).get_vocabulary().parse("Zéro un") == ("0", "1")
