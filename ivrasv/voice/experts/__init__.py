"""Experts: the models that score each token of an answer against a speaker."""
