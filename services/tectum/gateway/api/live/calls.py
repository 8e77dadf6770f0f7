"""Makes a session's requests. Each is a call like any other, with its account, place and trace."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tectum.gateway.api.admission import Admission
from tectum.gateway.api.live.messages import Ask, Start
from tectum.gateway.api.live.window import Window, chat_request, render, with_images
from tectum.gateway.context import RequestContext
from tectum.gateway.gateway import Gateway
from tectum.gateway.media.options import errors_name
from tectum.gateway.prompt.renderer import SHORT_TEXT_BYTES, RenderedRequest

_TEXT_BYTES_PER_FRAME = 64


@dataclass(frozen=True)
class SessionCalls:
    gateway: Gateway
    admission: Admission
    session: RequestContext
    headers: Mapping[str, str]
    start: Start

    @contextmanager
    def open(self, name: str, *, is_counted: bool = True) -> Iterator[RequestContext]:
        """Call it in a task of its own, whose log lines then carry the call's id."""
        with self.admission.admit(name, self.headers, is_counted=is_counted) as context:
            context.watched.span.set_attribute("tectum.session.id", self.session.id)
            # In the queues, all of a session's requests share the turns of one call.
            context.place = replace(context.place, call=self.session.id)
            context.enter_queue()
            yield context

    async def check_start(self) -> None:
        """Refuse now what would make every frame fail."""
        await self.gateway.adapter_of(self.start.options.model)
        count = self.start.window.window_frames
        with errors_name(f"a window of {count} frames"):
            await self._render([0.0] * count, None, self.session)

    async def check_ask(self, ask: Ask) -> None:
        await self._render([], ask, self.session)

    async def request(
        self, window: Window, ask: Ask | None, context: RequestContext
    ) -> RenderedRequest:
        """Without a question, it is the prefix of every question about this window."""
        for frame in window.frames:
            context.fetched[id(frame.part)] = frame.part, frame.part.source, frame.source_hash
        return with_images(await self._render(window.times, ask, context), window)

    async def _render(
        self, times: list[float], ask: Ask | None, context: RequestContext
    ) -> RenderedRequest:
        nbytes = self.start.nbytes + len(times) * _TEXT_BYTES_PER_FRAME + (ask.nbytes if ask else 0)
        work = partial(render, chat_request(self.start, times, ask))
        return await self.gateway.read(
            work, context, nbytes=nbytes, is_short=nbytes <= SHORT_TEXT_BYTES
        )
