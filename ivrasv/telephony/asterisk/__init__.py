"""Asterisk's protocols: FastAGI for tickets and results, and AudioSocket as an alternative to SIP."""
