"""The built-in front ends for word HMMs. Each returns an array of shape (frames, features)."""

import numpy as np

from ivrasv.speech.answer import Answer
from ivrasv.speech.features import MFCC_COUNT, Frames


def compute_plain_features(answer: Answer) -> Frames:
    """Return 13 MFCCs with their deltas and double deltas."""
    return answer.cepstra


def compute_cmn_features(answer: Answer) -> Frames:
    """Return the segmentation paper's features: MFCCs after cepstral mean normalisation (CMN), and deltas.

    The mean is taken over the tokens only, and not over the pauses.
    """
    frames = answer.cepstra
    speech_frames = np.concatenate([frames[token.start : token.end, :MFCC_COUNT] for token in answer.tokens])
    frames[:, :MFCC_COUNT] -= speech_frames.mean(axis=0)
    return frames


def compute_static_features(answer: Answer) -> Frames:
    """Return the confusion-matrix paper's features: 12 MFCCs, without energy or deltas."""
    return answer.cepstra[:, 1:MFCC_COUNT]
