"""Bounds the requests that the gateway holds, in number and in bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tectum.runtime.errors import InvalidRequest, Overloaded
from tectum.runtime.settings import Settings


class Admission:
    def __init__(self, settings: Settings, seq_slots: Callable[[], int]) -> None:
        self.requests = 0
        self.bytes = 0
        self._settings = settings
        self._seq_slots = seq_slots

    @contextmanager
    def hold(self) -> Iterator[Callable[[int], None]]:
        """Count one request until it ends. The function counts its bytes, as they arrive."""
        settings, slots = self._settings, self._seq_slots()
        if slots and self.requests >= slots + settings.max_queued_requests:
            raise Overloaded(
                f"the queue is full: {self.requests} requests are live, and at most {slots} may "
                f"run while {settings.max_queued_requests} wait (--max-queued-requests)"
            )
        held = 0

        def count(nbytes: int) -> None:
            nonlocal held
            self.check_size(held + nbytes)
            if self.bytes + nbytes > settings.max_queued_bytes:
                raise Overloaded(
                    f"the queue is full: its requests would hold {self.bytes + nbytes} bytes, "
                    f"over the limit of {settings.max_queued_bytes} (--max-queued-bytes)"
                )
            held += nbytes
            self.bytes += nbytes

        self.requests += 1
        try:
            yield count
        finally:
            self.requests -= 1
            self.bytes -= held

    def check_size(self, nbytes: int) -> None:
        """Refuse a request that could not be held even alone."""
        for limit, flag in [
            (self._settings.max_request_bytes, "--max-request-bytes"),
            (self._settings.max_queued_bytes, "--max-queued-bytes"),
        ]:
            if nbytes > limit:
                raise InvalidRequest(
                    f"the request has at least {nbytes} bytes, over the limit of {limit} ({flag})"
                )
