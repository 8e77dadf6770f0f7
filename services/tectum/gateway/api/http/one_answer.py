"""Answers a call that has one prompt and one choice, as the Responses and Messages APIs do.

A builder turns the deltas into its API's events, and keeps what they add up to. So an answer that
is not streamed is the same one, with the events left unsent.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from tectum.gateway.api.http.bodies import OneAnswerCall
from tectum.gateway.api.http.connection import Connection
from tectum.gateway.api.http.lazy_json import token_id_array
from tectum.gateway.api.http.usage import media_headers
from tectum.gateway.context import RequestContext
from tectum.gateway.gateway import Gateway
from tectum.gateway.generation.generation import Generation
from tectum.gateway.output.choices import Delta
from tectum.gateway.request import Json
from tectum.runtime.errors import RequestError


class AnswerBuilder(ABC):
    def __init__(
        self, call: OneAnswerCall, generation: Generation, gateway: Gateway, request_id: str
    ) -> None:
        self.call = call
        self.usage = generation.usage
        self.model = call.request.options.model or gateway.model_names[0]
        self.request_id = request_id
        self.token_bytes = gateway.token_bytes
        self._prompt_token_ids = generation.prompt_token_ids
        self._token_ids: list[int] = []

    @abstractmethod
    def start(self) -> Iterator[Json]:
        """The events before the first delta's. By then the prompt's usage is known."""

    @abstractmethod
    def add(self, deltas: list[Delta]) -> Iterator[Json]:
        """Their events, and the stream's last ones if they finish the answer."""

    @abstractmethod
    def fail(self, error: RequestError) -> list[Json]:
        """The events that end a stream that has begun and cannot go on."""

    @abstractmethod
    def body(self) -> Json:
        """The answer as it stands."""

    def note_tokens(self, deltas: list[Delta]) -> None:
        if self.call.return_token_ids:
            self._token_ids += [delta.token.id for delta in deltas if delta.token]

    def token_id_fields(self) -> Json:
        if not self.call.return_token_ids:
            return {}
        return {
            "prompt_token_ids": token_id_array(self._prompt_token_ids),
            "token_ids": token_id_array(self._token_ids),
        }


async def send_answer(
    builder_type: type[AnswerBuilder],
    gateway: Gateway,
    call: OneAnswerCall,
    connection: Connection,
    context: RequestContext,
) -> None:
    (generation,) = await gateway.prepare([call.request], context, streams=call.stream)
    connection.response_headers |= media_headers(generation.usage)
    builder = builder_type(call, generation, gateway, context.id)
    connection.use_named_events(on_failure=builder.fail)
    has_started = False
    async with generation:
        async for deltas in generation:
            builder.note_tokens(deltas)
            events = [] if has_started else [*builder.start()]
            events += builder.add(deltas)
            has_started = True
            if call.stream:
                generation.hold_streamed(len(deltas))
                await connection.send_events(events)
    if call.stream:
        await connection.send_events([], done=True)
    else:
        await connection.send_json(builder.body())
