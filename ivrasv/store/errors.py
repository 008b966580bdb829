"""Input errors that the HTTP API maps to distinct status codes."""

from ivrasv.errors import InputError


class NotFoundError(InputError):
    """The requested account, call or entry does not exist."""


class ConflictError(InputError):
    """The action conflicts with the current state of the store."""


class ThrottledError(InputError):
    """The request exceeds a rate limit."""
