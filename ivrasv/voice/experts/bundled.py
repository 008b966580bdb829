"""The expert for the small speaker embedding network in a language pack."""

import hashlib

import numpy as np

from ivrasv.errors import InputError
from ivrasv.speech.answer import Answer
from ivrasv.speech.audio import Samples
from ivrasv.speech.features import Frames, compute_log_mel
from ivrasv.voice.arrays import Array
from ivrasv.voice.experts.embeddings import EmbeddingExpert
from ivrasv.voice.experts.expert import Place
from ivrasv.voice.experts.speaker_network import TIME_STRIDE, SpeakerNetwork

NETWORK_FILE_NAME = "speaker.onnx"
NETWORK_BAND_COUNT = 64
NETWORK_LOW_HZ = 60
NETWORK_HIGH_HZ = 3900
# The network was trained on speech that keeps this many frames at each edge of a pause.
_MARGIN_FRAMES = 3


def compute_network_features(samples: Samples) -> Frames:
    """Return log-mel energies of shape (frames, NETWORK_BAND_COUNT)."""
    return compute_log_mel(samples, NETWORK_BAND_COUNT, NETWORK_LOW_HZ, NETWORK_HIGH_HZ)


class BundledNetworkExpert(EmbeddingExpert):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        path = place.pack.directory / NETWORK_FILE_NAME
        if not path.is_file():
            raise InputError(f"{path}: is missing. Rebuild the pack with `ivrasv train`.")
        content = path.read_bytes()
        self.signature = hashlib.sha256(content).hexdigest()
        try:
            self._network = SpeakerNetwork(content)
        except ValueError as error:
            raise InputError(f"{path}: is not an ONNX model from `ivrasv train network`: {error}.") from None

    def observe(self, answer: Answer) -> list[Array]:
        """Run the network once on all tokens, with the pauses removed, and pool its output per token."""
        frames = compute_network_features(answer.samples)
        frame_indices = np.arange(len(frames))
        spans = np.array(
            [(token.start - _MARGIN_FRAMES, token.end + _MARGIN_FRAMES) for token in answer.tokens]
        )
        is_in_token = (spans[:, :1] <= frame_indices) & (frame_indices < spans[:, 1:])  # (tokens, frames)
        is_speech = is_in_token.any(axis=0)
        token_masks = is_in_token[:, is_speech][:, ::TIME_STRIDE].astype(np.float32)
        embeddings, pooling_weights = self._network(frames[is_speech], token_masks)
        return list(np.column_stack([pooling_weights, embeddings]))
