"""The acoustic models, which score HMM states for the segmenter."""
