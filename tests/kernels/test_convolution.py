import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ivrasv.kernels.convolution import Convolution
from ivrasv.speech.pack import LanguagePack
from ivrasv.voice.experts.bundled import NETWORK_BAND_COUNT, NETWORK_FILE_NAME
from ivrasv.voice.experts.speaker_network import SpeakerNetwork

ONNX_MODEL = (LanguagePack.load().directory / NETWORK_FILE_NAME).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("frame_count", [1, 2, 7, 230, 231])
def test_speaker_network_matches_onnxruntime(frame_count):
    import onnxruntime  # It is in the `large` extra, which `make test` does not install.

    rng = np.random.default_rng(frame_count)
    frames = rng.normal(0, 3, (frame_count, NETWORK_BAND_COUNT)).astype(np.float32)
    membership = rng.integers(0, 2, (5, (frame_count + 1) // 2)).astype(np.float32)
    inputs = {"frames": frames[None], "membership": membership[None]}
    expected_outputs = onnxruntime.InferenceSession(ONNX_MODEL).run(None, inputs)
    for actual, expected in zip(
        SpeakerNetwork(ONNX_MODEL)(frames, membership), expected_outputs, strict=True
    ):
        assert np.linalg.norm(actual - expected) <= 2e-3 * np.linalg.norm(expected)


@given(
    kernel_shape=st.sampled_from([(1, 1), (3, 1), (3, 3), (3, 5)]),
    channel_count=st.integers(1, 70),
    output_count=st.integers(1, 70),
    amplitude=st.sampled_from([1e-6, 1, 1e6]),
)
def test_convolution_worst_case_input_does_not_overflow(kernel_shape, channel_count, output_count, amplitude):
    layer = Convolution(np.ones((*kernel_shape, channel_count, output_count)), np.zeros(output_count))
    centre_output = layer(np.full((9, 9, channel_count), amplitude, np.float32))[4, 4]
    np.testing.assert_allclose(centre_output, amplitude * channel_count * np.prod(kernel_shape), rtol=2e-3)


@pytest.mark.parametrize("content", [b"", b"text", ONNX_MODEL[:-100], b"\xff" * 99], ids=range(4))
def test_speaker_network_invalid_file_is_rejected(content):
    with pytest.raises(ValueError, match="protobuf"):
        SpeakerNetwork(content)
