"""Measures the kernels' CPU time on one core, on five-digit answers from a bundled synthesized voice.

python -m benchmarks.kernels
"""

import time
from collections.abc import Callable

import numpy as np
from hmmlearn.hmm import GMMHMM
from threadpoolctl import threadpool_limits

from ivrasv.kernels.filterbank import INSTRUCTION_SET
from ivrasv.kernels.trellis import Viterbi
from ivrasv.softphone.voice import RecordedVoice, list_bundled_voices
from ivrasv.speech.acoustic.gmm import PhonemeHmms, compute_normalised_mfcc
from ivrasv.speech.audio import RATE, Samples
from ivrasv.speech.features import compute_log_mel, compute_mfcc
from ivrasv.speech.grammar import SILENCE
from ivrasv.speech.pack import LanguagePack
from ivrasv.speech.segmenter import Segmenter
from ivrasv.speech.vocabulary import UnitSequence
from ivrasv.voice.verifier import Verifier

type Workload = Callable[[Samples, UnitSequence], object]

ANSWER_COUNT = 50
PACKET_SAMPLES = 160


def measure_cpu_seconds(function: Callable[[], object], repeat_count: int = 5) -> float:
    """Return the median CPU time of `repeat_count` calls of `function`."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.process_time()
        function()
        durations.append(time.process_time() - start_time)
    return float(np.median(durations))


def report_speed(label: str, workload: Workload, answers: list[tuple[Samples, UnitSequence]]) -> None:
    cpu_seconds = measure_cpu_seconds(lambda: [workload(*answer) for answer in answers])
    audio_seconds = sum(len(samples) for samples, _ in answers) / RATE
    print(
        f"{label}: {audio_seconds / cpu_seconds:,.0f} times real time, "
        f"{1000 * cpu_seconds / len(answers):.2f} ms per answer"
    )


def make_streaming_workload(segmenter: Segmenter) -> Workload:
    def decode_stream(samples: Samples, text: UnitSequence) -> object:
        decoder = segmenter.start_stream(text)
        for offset in range(0, len(samples), PACKET_SAMPLES):
            decoder.feed(samples[offset : offset + PACKET_SAMPLES])
        return decoder.get_answer()

    return decode_stream


def make_verification_workload(recipe_name: str, voice_name: str) -> Workload:
    verifier = Verifier.load(recipe_name)
    voice = RecordedVoice.load_bundled(voice_name)
    segment_audio = verifier.segmenter.segment_audio
    cohort = verifier.build_cohort([])
    answers = [segment_audio(voice.render_text(text), text) for text in verifier.generate_enrolment_texts()]
    model = verifier.enrol(answers, cohort)
    return lambda samples, text: verifier.score(segment_audio(samples, text), model, cohort)


def compare_with_hmmlearn(pack: LanguagePack, samples: Samples, text: UnitSequence) -> None:
    """Time Viterbi alignment in both implementations, on one left-to-right HMM of `text` and its pauses."""
    phoneme_hmms = PhonemeHmms.load(pack.directory)
    states = [SILENCE]
    for unit in text:
        states += [*phoneme_hmms.get_state_chain(pack.lexicon[unit][0]), SILENCE]
    hmm = phoneme_hmms.hmm.select_states(states)
    hmm.weights[:] /= hmm.weights.sum(1, keepdims=True)
    reference = GMMHMM(hmm.state_count, hmm.weights.shape[1], covariance_type="diag")
    reference.weights_ = hmm.weights
    reference.means_ = hmm.means
    reference.covars_ = hmm.variances
    reference.startprob_ = np.eye(hmm.state_count)[0]
    self_loops = hmm.self_loop_probabilities[:-1]
    reference.transmat_ = np.diag([*self_loops, 1]) + np.diag(1 - self_loops, 1)
    frames = compute_normalised_mfcc(compute_log_mel(samples), phoneme_hmms.mean_spectrum)

    def align_frames() -> np.ndarray:
        search = Viterbi(hmm.graph)
        search.feed(hmm.gmms.compute_log_likelihoods(frames))
        return search.trace_path(hmm.state_count - 1)

    agreement = np.mean(align_frames() == reference.decode(frames)[1])
    kernel_ms = 1000 * measure_cpu_seconds(align_frames, 51)
    reference_ms = 1000 * measure_cpu_seconds(lambda: reference.decode(frames), 11)
    print(
        f"aligning {len(frames)} frames with {hmm.state_count} states: {kernel_ms:.2f} ms, "
        f"hmmlearn {reference_ms:.1f} ms, {reference_ms / kernel_ms:.0f} times as fast; "
        f"{agreement:.0%} of frames in the same state"
    )


def main() -> None:
    pack = LanguagePack.load("en")
    voice_name = list_bundled_voices()[0]
    voice = RecordedVoice.load_bundled(voice_name)
    rng = np.random.default_rng(0)
    texts = [tuple(map(str, rng.integers(10, size=5))) for _ in range(ANSWER_COUNT)]
    answers = [(np.pad(voice.render_text(text), (2400, 1600)), text) for text in texts]
    print(f"{INSTRUCTION_SET}; answers of {np.mean([len(samples) for samples, _ in answers]) / RATE:.1f} s")
    report_speed("features", lambda samples, _: compute_mfcc(samples), answers)
    for acoustic in ("gaussian", "neural"):
        segmenter = Segmenter(pack, "digits", acoustic)
        report_speed(f"features and segmentation, {acoustic}", segmenter.segment_audio, answers)
        report_speed(f"the same in 20 ms packets, {acoustic}", make_streaming_workload(segmenter), answers)
    compare_with_hmmlearn(pack, *answers[0])
    for recipe_name in ("paper", "default"):
        workload = make_verification_workload(recipe_name, voice_name)
        report_speed(f"features, segmentation and scoring, recipe {recipe_name}", workload, answers)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
