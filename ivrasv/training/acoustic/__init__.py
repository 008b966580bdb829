"""Training of the segmenter's acoustic models."""
