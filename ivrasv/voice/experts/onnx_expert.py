"""The expert for a third-party ONNX speaker embedding model, from the Hugging Face Hub or a local file."""

import hashlib
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import soxr
from pydantic import BaseModel, ConfigDict, Field

from ivrasv.errors import InputError
from ivrasv.speech.answer import Answer
from ivrasv.speech.audio import PCM_FULL_SCALE, RATE, Samples
from ivrasv.speech.features import HOP, WINDOW_LENGTH
from ivrasv.voice.arrays import Array
from ivrasv.voice.experts.embeddings import EmbeddingExpert
from ivrasv.voice.experts.expert import Place
from ivrasv.voice.experts.vectors import l2_normalise

HUB_SCHEME = "hf://"
# Kept on each side of a token, because the segmenter trims weak sounds.
_MARGIN_SAMPLES = 2 * HOP
# Shorter speech is repeated to this length, because some models return NaN when they pool a few frames.
_MIN_SPEECH_SAMPLES = RATE


class FrontEnd(BaseModel):
    """The input features that a model was trained on. The defaults are 3D-Speaker's.

    The field names are recipe keys, and are hashed into the expert's signature.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    # The input's shape: (1, time, bands), (1, bands, time), or (1, samples) with values in [-1, 1].
    input: Literal["frames", "bands", "waveform"] = "frames"
    rate: int = Field(default=16000, ge=RATE, le=48000)
    bands: int = Field(default=80, ge=8, le=128)
    window: Literal["povey", "hamming", "hanning"] = "povey"
    low_hz: float = Field(default=20, ge=0, le=1000)
    high_hz: float | None = Field(default=None, gt=1000)  # None selects the Nyquist frequency.
    subtract: Literal["mean", "nothing"] = "mean"

    def __call__(self, samples: Samples) -> Array:
        resampled = np.asarray(soxr.resample(samples, RATE, self.rate))
        if self.input == "waveform":
            return resampled[None]
        frames = self._compute_filter_bank(resampled * PCM_FULL_SCALE)
        if self.subtract == "mean":
            frames -= frames.mean(axis=0)
        return (frames if self.input == "frames" else frames.T)[None]

    def _compute_filter_bank(self, samples: Array) -> Array:
        """Return Kaldi's log-mel filter bank features, with 25 ms windows every 10 ms."""
        import kaldi_native_fbank as kaldi

        options = kaldi.FbankOptions()
        options.frame_opts.samp_freq = self.rate
        options.frame_opts.window_type = self.window
        options.frame_opts.dither = 0  # Dither would make scores non-deterministic.
        options.mel_opts.num_bins = self.bands
        options.mel_opts.low_freq = self.low_hz
        options.mel_opts.high_freq = min(self.high_hz or self.rate, self.rate / 2)
        extractor = kaldi.OnlineFbank(options)
        extractor.accept_waveform(self.rate, samples.tolist())
        return np.array(
            [extractor.get_frame(index) for index in range(extractor.num_frames_ready)], np.float32
        )


class OnnxExpert(EmbeddingExpert):
    """Runs a model with ONNX Runtime. docs/large.md describes the options.

    `model` is hf://OWNER/REPOSITORY/FILE, or a path relative to the recipe's directory.
    """

    ranks_units = False

    def __init__(
        self,
        place: Place,
        *,
        model: str,
        sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None,
        revision: str = "main",
        output: str | None = None,  # None selects the model's first output.
        front_end: FrontEnd = FrontEnd(),  # noqa: B008 (it is immutable)
    ) -> None:
        super().__init__(place)
        pinned_hash = sha256.lower() if sha256 else None
        if model.startswith(HUB_SCHEME):
            path = _download_model(model, revision, pinned_hash)
        else:
            path = place.recipe_directory / model
        self._model_name = model
        self._front_end = front_end
        self._session = _create_session(_read_pinned_model(path, pinned_hash), path)
        self._output_name = output or self._session.get_outputs()[0].name
        self.signature = (
            f"{pinned_hash} {self._output_name} {front_end.model_dump_json(exclude_defaults=True)}"
        )
        self._validate_model()

    def observe(self, answer: Answer) -> list[Array]:
        """Give every token the embedding of the whole answer, because these models need seconds of speech."""
        is_speech = np.zeros(len(answer.samples), bool)
        for token in answer.tokens:
            start = max(token.start * HOP - _MARGIN_SAMPLES, 0)
            end = (token.end - 1) * HOP + WINDOW_LENGTH + _MARGIN_SAMPLES
            is_speech[start:end] = True
        embedding = self.compute_embedding(answer.samples[is_speech])
        pooling_weight = np.ones(1, np.float32)
        return [np.concatenate([pooling_weight, embedding])] * len(answer.tokens)

    def compute_embedding(self, speech: Samples) -> Array:
        """Return the embedding of `speech` as a unit vector."""
        features = self._front_end(np.resize(speech, max(len(speech), _MIN_SPEECH_SAMPLES)))
        (embedding,) = self._session.run([self._output_name], {self._session.get_inputs()[0].name: features})
        if not np.isfinite(embedding).all():
            raise InputError(f"{self._model_name}: returned an embedding that contains NaN or infinity.")
        return l2_normalise(embedding.ravel().astype(np.float32))

    def _validate_model(self) -> None:
        """Run the model on noise, so that a wrong configuration fails at start-up and not in a call."""
        noise = np.random.default_rng(0).normal(0, 0.05, 3 * RATE).astype(np.float32)
        try:
            embedding_sizes = {
                len(self.compute_embedding(noise[:length])) for length in (_MIN_SPEECH_SAMPLES, len(noise))
            }
        except InputError, ImportError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class.
            reason = " ".join(str(error).split())
            raise InputError(
                f"{self._model_name}: is incompatible with `front_end` or `output`: {reason}"
            ) from None
        if len(embedding_sizes) > 1:
            raise InputError(
                f'{self._model_name}: the size of "{self._output_name}" depends on the length of the speech. '
                "Set `output` to the embedding."
            )


def _read_pinned_model(path: Path, pinned_hash: str | None) -> bytes:
    """Return the verified content. The session runs these bytes, so later changes to `path` are ignored."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read the recipe's model: {error.strerror}.") from None
    actual_hash = hashlib.sha256(content).hexdigest()
    if not pinned_hash:
        raise InputError(
            f"{path}: is not pinned. If its publisher lists the same hash, add "
            f'sha256 = "{actual_hash}" to the expert\'s options in your recipe.'
        )
    if actual_hash != pinned_hash:
        raise InputError(
            f"{path}: is not the pinned model: expected sha256 {pinned_hash}, got {actual_hash}."
        )
    return content


def _download_model(model_url: str, revision: str, pinned_hash: str | None) -> Path:
    """Return the model's path in the Hub cache. A cached file with `pinned_hash` needs no request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    components = model_url.removeprefix(HUB_SCHEME).split("/", 2)
    if len(components) < 3 or not all(components):
        raise InputError(f"{model_url}: is not of the form {HUB_SCHEME}OWNER/REPOSITORY/FILE.")
    owner, repository, filename = components
    repository_id = f"{owner}/{repository}"
    try:
        cached_path = try_to_load_from_cache(repository_id, filename, revision=revision)
        if (
            isinstance(cached_path, str)
            and hashlib.sha256(Path(cached_path).read_bytes()).hexdigest() == pinned_hash
        ):
            return Path(cached_path)
        return Path(hf_hub_download(repository_id, filename, revision=revision))
    except Exception as error:  # The client propagates the exceptions of whichever HTTP library it uses.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"{model_url}: cannot download the model: {reason}. `model` also accepts a local path."
        ) from None


def _create_session(content: bytes, path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Calls are already scored in parallel, and the runtime's idle threads would spin.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    try:
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class.
        raise InputError(f"{path}: is not an ONNX model: {str(error).splitlines()[0]}") from None
