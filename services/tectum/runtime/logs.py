"""Log lines, for a terminal or as JSON. They name the service and the request, never its prompt."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

request_id: ContextVar[str] = ContextVar("request_id", default="")
trace_id: ContextVar[str] = ContextVar("trace_id", default="")


def _ids() -> dict[str, str]:
    return {variable.name: variable.get() for variable in (request_id, trace_id) if variable.get()}


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        ids = "".join(f" {name}={value}" for name, value in _ids().items())
        return super().formatMessage(record) + ids


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "service": self._service}
        line |= {"message": record.getMessage(), **_ids()}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when a caller leaves just as its call's status is being sent."""
    error = record.exc_info[1] if record.exc_info else None
    return not (record.name.startswith("grpc.") and "SendStatusFromServerOperation" in str(error))


def configure_logging(name: str, level: str, format: str) -> None:
    handler = logging.StreamHandler()
    text = _TextFormatter(f"%(asctime)s %(levelname)-7s {name:8}%(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter(name) if format == "json" else text)
    handler.addFilter(_is_worth_logging)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("tectum").setLevel(level.upper())
