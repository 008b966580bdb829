"""Reproduces the experiments of both papers on open data, and writes docs/papers.md."""
