"""Measures each bulk command and the HTTP API, on a small input and on one ten times as large."""
