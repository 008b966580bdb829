"""Retrains the phoneme GMMs on simulated telephone audio, using the alignments from clean speech."""

from dataclasses import replace

import numpy as np

from ivrasv.common.progress import ProgressTracker
from ivrasv.speech.acoustic.gmm import NOISE_STATE_COUNT, PhonemeHmms, compute_normalised_mfcc
from ivrasv.speech.features import Frames, compute_log_mel
from ivrasv.speech.grammar import SILENCE
from ivrasv.speech.hmm import Hmm, HmmEstimator, compute_statistics, split_components
from ivrasv.training.acoustic.alignment import COMPONENTS_PER_STATE, compute_mean_spectrum, create_estimator
from ivrasv.training.acoustic.dataset import PHONEME_COLUMN, AcousticDataset, Labels

FRAMES_PER_EXAMPLE = 350
MAX_FRAMES_PER_STATE = 20_000
MIN_FRAMES_PER_STATE = 20 * COMPONENTS_PER_STATE


def retrain_on_augmented_audio(
    clean_hmms: PhonemeHmms,
    dataset: AcousticDataset,
    example_count: int,
    rng: np.random.Generator,
    track_progress: ProgressTracker,
) -> PhonemeHmms:
    """Return `clean_hmms` with re-estimated GMMs. A state with too few frames keeps its GMM."""
    frames, states, mean_spectrum = _generate_features(dataset, example_count, rng, track_progress)
    estimator = create_estimator(frames)
    hmm = clean_hmms.hmm.select_states(range(clean_hmms.hmm.state_count))  # a copy

    def retrain_states(state_range: slice, state_frames: Frames) -> None:
        state_count = state_range.stop - state_range.start
        state_frames = state_frames[rng.permutation(len(state_frames))[: state_count * MAX_FRAMES_PER_STATE]]
        if len(state_frames) >= state_count * MIN_FRAMES_PER_STATE:
            gmm = _train_gmm(state_frames, state_count * COMPONENTS_PER_STATE, estimator)
            hmm.weights[state_range] = gmm.weights.reshape(state_count, COMPONENTS_PER_STATE)
            hmm.means[state_range] = gmm.means.reshape(state_count, COMPONENTS_PER_STATE, -1)
            hmm.variances[state_range] = gmm.variances.reshape(state_count, COMPONENTS_PER_STATE, -1)

    # Noise varies more than any phoneme, so the components of one large GMM are divided among its states.
    retrain_states(slice(0, NOISE_STATE_COUNT), frames[states == SILENCE])
    for state in track_progress(range(NOISE_STATE_COUNT, hmm.state_count), "Retraining phoneme HMMs"):
        retrain_states(slice(state, state + 1), frames[states == state])
    return replace(clean_hmms, hmm=hmm, mean_spectrum=mean_spectrum)


def _generate_features(
    dataset: AcousticDataset, example_count: int, rng: np.random.Generator, track_progress: ProgressTracker
) -> tuple[Frames, Labels, Frames]:
    """Return the MFCCs (frames, features), their phoneme states (frames,) and the mean spectrum (bands,).

    The audio is discarded after each example, because it would dominate memory use.
    """
    log_mels, states = [], []
    for _ in track_progress(range(example_count), "Simulating channels"):
        samples, labels = dataset.sample_example(FRAMES_PER_EXAMPLE, rng)
        log_mels.append(compute_log_mel(samples))
        states.append(labels[:, PHONEME_COLUMN])
    mean_spectrum = compute_mean_spectrum(log_mels)
    frames = np.concatenate([compute_normalised_mfcc(log_mel, mean_spectrum) for log_mel in log_mels])
    return frames, np.concatenate(states), mean_spectrum


def _train_gmm(frames: Frames, component_count: int, estimator: HmmEstimator) -> Hmm:
    """Train a GMM by binary splitting, and return it as a single-state HMM."""
    gmm = estimator.train([frames], state_count=1, component_count=1)
    current_count = 1
    while current_count < component_count:
        current_count = min(2 * current_count, component_count)
        gmm = estimator.run_baum_welch(
            split_components(gmm, current_count), lambda hmm: compute_statistics(hmm, [frames])
        )
    return gmm
