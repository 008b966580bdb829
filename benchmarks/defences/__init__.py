"""Benchmarks of the replay check, the watchlist and adaptation."""
