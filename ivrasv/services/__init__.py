"""The business rules of verification, enrolment and administration, for calls, the HTTP API and the CLI.

Methods block on SQL or on scoring, so the daemon calls them from worker threads. This module imports
nothing, so that the account commands do not load the speech libraries.
"""
