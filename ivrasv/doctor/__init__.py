"""Checks of a deployment, each with a remedy if it fails. They neither create nor migrate a store."""
