"""Writes the log events of the daemon and its libraries to standard error, from a background thread."""

import logging
import queue
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import QueueHandler, QueueListener

import structlog
from structlog.typing import EventDict, Processor

from ivrasv.common.logging_config import create_console_renderer
from ivrasv.daemon.settings import LogSettings

MAX_QUEUED_RECORDS = 100_000

# At `info` and below, these log every request and SQL statement, with parameters that may be secret.
_VERBOSE_LOGGERS = ("alembic", "asyncio", "httpcore", "httpx", "sqlalchemy", "uvicorn")


class _DroppingQueueHandler(QueueHandler):
    """Drops records when the queue is full, so that a blocked log reader cannot stall the audio."""

    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        pass


@contextmanager
def configure_logging(settings: LogSettings) -> Iterator[None]:
    """Route structlog, `logging` and warnings to standard error, and flush the queue on exit."""
    shared_processors: list[Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper("iso"),
    ]
    structlog.configure(
        processors=[
            structlog.stdlib.filter_by_level,
            *shared_processors,
            structlog.stdlib.ProcessorFormatter.wrap_for_formatter,
        ],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )
    record_queue: queue.Queue[logging.LogRecord] = queue.Queue(MAX_QUEUED_RECORDS)
    handler = _DroppingQueueHandler(record_queue)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=_create_output_processors(settings),
            foreign_pre_chain=[*shared_processors, _wrap_library_event],
        )
    )
    root_logger = logging.getLogger()
    root_logger.addHandler(handler)
    set_log_level(settings)
    for name in _VERBOSE_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.captureWarnings(True)
    listener = QueueListener(record_queue, logging.StreamHandler(sys.stderr))
    listener.start()
    try:
        yield
    finally:
        root_logger.removeHandler(handler)
        logging.captureWarnings(False)
        listener.stop()
        structlog.reset_defaults()


def set_log_level(settings: LogSettings) -> None:
    logging.getLogger().setLevel(settings.level.upper())


def _wrap_library_event(_logger: object, _level: str, event: EventDict) -> EventDict:
    """Move a library's text to the `message` field, so that `event` is always a documented name."""
    return {**event, "event": "library", "logger": event["_record"].name, "message": event["event"]}


def _create_output_processors(settings: LogSettings) -> list[Processor]:
    is_terminal = sys.stderr.isatty()
    renderer: Processor = structlog.processors.JSONRenderer()
    if settings.format == "console" or (settings.format == "auto" and is_terminal):
        renderer = create_console_renderer(colors=is_terminal, sort_keys=False)
    return [
        structlog.stdlib.ProcessorFormatter.remove_processors_meta,
        structlog.processors.format_exc_info,
        renderer,
    ]
