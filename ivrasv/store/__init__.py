"""Persistence: accounts, speaker models and calls in SQL, encrypted per account, with Redis as a cache.

Most modules contain the queries of one table, as functions that take an open `Transaction`. The business
rules that combine those queries are in `ivrasv.services`.
"""
