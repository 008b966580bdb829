"""Helpers and limits that every layer shares."""
