"""Measures how many concurrent calls a host can carry, using a temporary daemon and store."""
