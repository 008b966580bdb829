"""The exception hierarchy. Each message is one line that is safe to show to a user."""


class IvrasvError(Exception):
    """Base class of the expected failures, which the CLI prints without a traceback.

    Attributes:
        parameter: The name of the argument that remedies the error, such as "channel". Each
            interface formats it in its own syntax, as a flag or as a query parameter.
    """

    def __init__(self, message: str, *, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class InputError(IvrasvError):
    """A file, request or argument is invalid."""


class ConfigError(IvrasvError):
    """A setting is invalid, or names a resource (address, key, certificate) that is unusable."""


class StoreUnavailableError(IvrasvError):
    """The database is unreachable, locked or full. A retry may succeed."""


class CapacityError(IvrasvError):
    """The daemon is at its call limit or is draining. A retry may succeed."""


class CallError(IvrasvError):
    """An outgoing call was rejected, or did not have the expected outcome."""
