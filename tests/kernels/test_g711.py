import subprocess

import numpy as np
import pytest

from ivrasv.kernels import g711

LAWS = [("ul", g711.decode_ulaw, g711.encode_ulaw), ("al", g711.decode_alaw, g711.encode_alaw)]


def convert_with_sox(sox, data, source_format, target_format):
    command = [sox, "-D", "-t", source_format, "-r", "8000", "-c", "1", "-", "-t", target_format, "-"]
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout


@pytest.mark.parametrize(("law", "decode", "encode"), LAWS)
def test_g711_all_codes_and_samples_match_sox(program, law, decode, encode):
    sox, codes, samples = program("sox"), bytes(range(256)), np.arange(-32768, 32768, dtype=np.int16)
    assert (decode(codes) * 32768 == np.frombuffer(convert_with_sox(sox, codes, law, "s16"), np.int16)).all()
    assert encode(samples.astype(np.float32) / 32768) == convert_with_sox(sox, samples.tobytes(), "s16", law)


@pytest.mark.parametrize(("law", "decode", "encode"), LAWS)
def test_g711_out_of_range_samples_are_clipped(law, decode, encode):
    decoded = decode(encode(np.array([9, np.inf, -9, np.nan], np.float32)))
    assert decoded == pytest.approx([0.98, 0.98, -0.98, 0], abs=0.005)


@pytest.mark.parametrize(("law", "decode", "encode"), LAWS)
def test_g711_empty_input_gives_empty_output(law, decode, encode):
    assert encode(decode(b"")) == b""
