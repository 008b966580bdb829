"""Verifier evaluation: from a corpus or a scores file to error rates, plots and a recalibration."""
