"""Text-to-speech with Piper, which is licensed under the GPL and is therefore an optional dependency."""

import re
from pathlib import Path

import numpy as np
import soxr

from ivrasv.errors import InputError
from ivrasv.speech.audio import RATE, Samples
from ivrasv.speech.energy import trim_silence

HUB_REPOSITORY = "rhasspy/piper-voices"
_VOICE_NAME = re.compile(r"(?P<locale>(?P<language>[a-z]+)_[A-Z]+)-(?P<speaker>\w+)-(?P<quality>\w+)")
_SENTENCE_PAUSE_SAMPLES = RATE // 4


class PiperSynthesizer:
    def __init__(self, voice: str) -> None:
        """Load `voice`: a name on the Hugging Face Hub, such as en_US-ljspeech-medium, or an .onnx path."""
        from piper import PiperVoice

        model_path = Path(voice) if voice.endswith(".onnx") else _download_voice(voice)
        try:
            self._voice = PiperVoice.load(model_path)
        except Exception as error:  # onnxruntime's exceptions have no narrower base class.
            raise InputError(
                f"{model_path}: expected a Piper voice with its .json file in the same directory: {error}"
            ) from None

    def synthesize(self, text: str, length_scale: float = 1.0) -> Samples:
        """Return `text` as audio with no leading or trailing silence. Synthesis is stochastic."""
        from piper import SynthesisConfig

        segments = []
        for sentence in self._voice.synthesize(text, SynthesisConfig(length_scale=length_scale)):
            segments.append(
                trim_silence(soxr.resample(sentence.audio_float_array, sentence.sample_rate, RATE))
            )
            segments.append(np.zeros(_SENTENCE_PAUSE_SAMPLES, np.float32))
        return np.concatenate(segments[:-1]) if segments else np.zeros(0, np.float32)

    def synthesize_median_length(self, text: str, attempt_count: int, length_scale: float = 1.0) -> Samples:
        """Synthesize `text` `attempt_count` times, and return the result of median length.

        Piper occasionally truncates an isolated word or appends spurious speech to it.
        """
        candidates = [self.synthesize(text, length_scale) for _ in range(attempt_count)]
        return sorted(candidates, key=len)[attempt_count // 2]


def _download_voice(voice: str) -> Path:
    from huggingface_hub import hf_hub_download

    match = _VOICE_NAME.fullmatch(voice)
    if match is None:
        raise InputError(
            f'voice must be an .onnx file or a name such as en_US-ljspeech-medium, got "{voice}".'
        )
    hub_path = "/".join([*match.group("language", "locale", "speaker", "quality"), f"{voice}.onnx"])
    try:
        hf_hub_download(HUB_REPOSITORY, f"{hub_path}.json")
        return Path(hf_hub_download(HUB_REPOSITORY, hub_path))
    except OSError as error:
        reason = str(error).splitlines()[0]
        raise InputError(
            f"Cannot download {voice} from {HUB_REPOSITORY}: {reason} Specify a local .onnx file instead.",
            parameter="voice",
        ) from None
