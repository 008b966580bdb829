"""Audio decoding, feature extraction, HMMs and segmentation. Nothing here depends on the speaker."""
