"""Values to internal protobuf messages and back. What comes off the wire is checked here."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tectum.protocol.limits import DecodeLimits
from tectum.protocol.place import Place
from tectum.protocol.plan import MAX_BRANCH_POINTS, CrossSpan, Pixels, Plan, Span, Unit
from tectum.protocol.pooling import Pooling, PoolingMode
from tectum.protocol.sampling import ChoiceToken, Finish, Sampling, Token
from tectum.runtime.errors import InvalidRequest, quoted
from tectum.v1 import common_pb2, decode_pb2, encoder_pb2

CHUNK_BYTES = 2**20
# An event loop converts this many tokens at a time, which with logprobs takes a few milliseconds.
TOKENS_PER_SLICE = 128

_CACHED_TOKENS = 2**15
_LENGTH_DELIMITED = 2  # One of protobuf's wire types.
_INT32 = np.dtype("<i4")
_FLOAT32 = np.dtype("<f4")
_SAMPLING_FIELDS = [field.name for field in dataclasses.fields(Sampling)]
_FINISH_TO_WIRE = {
    None: decode_pb2.EngineToken.FINISH_UNSPECIFIED,
    Finish.STOP: decode_pb2.EngineToken.FINISH_STOP,
    Finish.LENGTH: decode_pb2.EngineToken.FINISH_LENGTH,
}
_FINISH_FROM_WIRE = {number: finish for finish, number in _FINISH_TO_WIRE.items()}


def chunks(data: bytes | bytearray | memoryview) -> Iterator[bytes]:
    starts = range(0, len(data), CHUNK_BYTES)
    return (bytes(data[start : start + CHUNK_BYTES]) for start in starts)


def serialized_pixel_requests(pixels: Pixels) -> Iterator[bytes]:
    """The `EncodeRequest`s that carry the pixels. protobuf would copy them three more times."""
    frames, height, width, _ = pixels.rgb.shape
    header = encoder_pb2.PixelChunk(frames=frames, height=height, width=width, layout=pixels.layout)
    rgb = pixels.rgb.reshape(-1).data
    for start in range(0, len(rgb), CHUNK_BYTES):
        data = rgb[start : start + CHUNK_BYTES]
        chunk = header.SerializeToString() + _field_start(header.DATA_FIELD_NUMBER, len(data))
        request = _field_start(
            encoder_pb2.EncodeRequest.PIXELS_FIELD_NUMBER, len(chunk) + len(data)
        )
        yield b"".join([request, chunk, data])


def _field_start(number: int, length: int) -> bytes:
    """What protobuf puts before a field of bytes or a message: its tag and length, as varints."""
    encoded = bytearray()
    for value in (number << 3 | _LENGTH_DELIMITED, length):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def place_to_wire(place: Place, now: float) -> common_pb2.Place:
    return common_pb2.Place(
        age_seconds=now - place.arrival,
        priority=place.priority,
        tenant=place.tenant,
        call=place.call,
    )


def place_from_wire(message: common_pb2.Place, now: float) -> Place:
    if not 0 <= message.age_seconds < math.inf:
        raise InvalidRequest(f"a request cannot be {message.age_seconds} seconds old")
    return Place(now - message.age_seconds, message.priority, message.tenant, message.call)


def unit_to_wire(unit: Unit) -> common_pb2.Unit:
    return common_pb2.Unit(key=unit.key, rows=unit.rows, embedding_bytes=unit.nbytes)


def unit_from_wire(message: common_pb2.Unit, row_bytes: int) -> Unit:
    if not message.embedding_bytes or message.embedding_bytes != message.rows * row_bytes:
        raise InvalidRequest(
            f"a unit of {message.rows} rows has {message.embedding_bytes} bytes, but a row of "
            f"this model has {row_bytes}"
        )
    return Unit(message.key, message.rows, message.embedding_bytes)


def plan_to_wire(plan: Plan) -> decode_pb2.Plan:
    cross = decode_pb2.Plan.CrossSpan
    return decode_pb2.Plan(
        token_ids=plan.token_ids.astype(_INT32).tobytes(),
        positions=plan.positions.astype(_INT32).tobytes(),
        spans=[decode_pb2.Plan.Span(start=s.start, unit=unit_to_wire(s.unit)) for s in plan.spans],
        cross_spans=[
            cross(start=s.start, end=s.end, keys=s.keys, unit=unit_to_wire(s.unit))
            for s in plan.cross_spans
        ],
        adapter=plan.adapter,
        cache_salt=plan.cache_salt,
        branch_points=plan.branch_points,
    )


def plan_from_wire(message: decode_pb2.Plan, vocab_size: int, axes: int, row_bytes: int) -> Plan:
    if len(message.token_ids) % 4 or len(message.positions) != axes * len(message.token_ids):
        raise InvalidRequest(f"a plan needs {axes} int32 positions for each int32 token id")
    token_ids = np.frombuffer(message.token_ids, _INT32)
    outside = token_ids[(token_ids < 0) | (token_ids >= vocab_size)]
    if len(outside):
        raise InvalidRequest(f"token id {outside[0]} is outside the vocabulary of {vocab_size}")
    spans = tuple(Span(s.start, unit_from_wire(s.unit, row_bytes)) for s in message.spans)
    bounds = [row for span in spans for row in (span.start, span.end)]
    bounds.append(len(token_ids))
    if bounds != sorted(bounds):
        raise InvalidRequest("a plan's spans must lie inside the prompt, in order, without overlap")
    positions = np.frombuffer(message.positions, _INT32).reshape(axes, len(token_ids))
    cross_spans = tuple(
        CrossSpan(s.start, s.end, s.keys, unit_from_wire(s.unit, row_bytes))
        for s in message.cross_spans
    )
    if any(span.keys > span.unit.rows for span in cross_spans):
        raise InvalidRequest("a cross span has more keys than its unit has rows")
    points = tuple(message.branch_points)
    if len(points) > MAX_BRANCH_POINTS or list(points) != sorted(points):
        raise InvalidRequest(f"a plan may have {MAX_BRANCH_POINTS} branch points, in order")
    adapter, cache_salt = message.adapter, message.cache_salt
    return Plan(token_ids, positions, spans, cross_spans, adapter, cache_salt, points)


def sampling_to_wire(sampling: Sampling) -> decode_pb2.EngineSampling:
    # Not `asdict`, which makes a deep copy of every value.
    fields = {name: getattr(sampling, name) for name in _SAMPLING_FIELDS}
    if sampling.pooling:
        fields["pooling"] = dataclasses.asdict(sampling.pooling)
    return decode_pb2.EngineSampling(**fields)


def sampling_from_wire(message: decode_pb2.EngineSampling) -> Sampling:
    if not (message.max_tokens and message.n and 0 <= message.temperature < math.inf):
        raise InvalidRequest("sampling needs max_tokens, n and a finite temperature")
    # ListFields leaves out a field that is zero, which matters where our default is not zero.
    fields: dict[str, Any] = {"temperature": 0.0, "length_penalty": 0.0}
    fields |= {field.name: value for field, value in message.ListFields()}
    fields |= {
        "stop_token_ids": frozenset(message.stop_token_ids),
        "logit_bias": dict(message.logit_bias),
    }
    if message.HasField("pooling"):
        fields["pooling"] = _pooling_from_wire(message)
    return Sampling(**fields)


def _pooling_from_wire(message: decode_pb2.EngineSampling) -> Pooling:
    pooling = message.pooling
    if pooling.mode not in set(PoolingMode):
        raise InvalidRequest(f"the pooling mode {quoted(pooling.mode)} is unknown")
    if message.n != 1 or message.use_beam_search or message.HasField("prompt_logprobs"):
        raise InvalidRequest("a request that pools has one sequence, and no logprobs")
    return Pooling(PoolingMode(pooling.mode), tuple(pooling.logit_token_ids))


def vector_to_wire(vector: NDArray[np.float32]) -> bytes:
    return vector.astype(_FLOAT32).tobytes()


def vector_from_wire(data: bytes) -> NDArray[np.float32]:
    return np.frombuffer(data, _FLOAT32)


def token_to_wire(chosen: ChoiceToken) -> decode_pb2.EngineToken:
    return decode_pb2.EngineToken(
        choice=chosen.choice,
        id=chosen.token.id,
        logprob=chosen.token.logprob,
        top_ids=[token_id for token_id, _ in chosen.token.alternatives],
        top_logprobs=[logprob for _, logprob in chosen.token.alternatives],
        finish=_FINISH_TO_WIRE[chosen.finish],
    )


def token_from_wire(message: decode_pb2.EngineToken) -> ChoiceToken:
    alternatives = tuple(zip(message.top_ids, message.top_logprobs, strict=True))
    token = Token(message.id, message.logprob, alternatives)
    return ChoiceToken(message.choice, token, _FINISH_FROM_WIRE[message.finish])


def write_plain_tokens(
    by_call: Sequence[tuple[int, list[ChoiceToken]]],
    message: decode_pb2.MultiplexResponse.PlainTokens,
) -> None:
    tokens = [chosen for _, own in by_call for chosen in own]
    message.calls.extend([call for call, _ in by_call])
    message.counts.extend([len(own) for _, own in by_call])
    message.choices.extend([chosen.choice for chosen in tokens])
    message.ids.extend([chosen.token.id for chosen in tokens])
    message.finishes.extend([_FINISH_TO_WIRE[chosen.finish] for chosen in tokens])


@dataclasses.dataclass(slots=True)
class TokenColumns:
    """One call's part of a message's plain tokens. Most readers need no object for each token."""

    choices: list[int]
    ids: list[int]
    finishes: list[Any]  # As on the wire, where 0 is none.

    def tokens(self) -> list[ChoiceToken]:
        return list(map(_plain_token, self.choices, self.ids, self.finishes))


def read_plain_tokens(
    message: decode_pb2.MultiplexResponse.PlainTokens,
) -> Iterator[tuple[int, TokenColumns]]:
    choices, ids, finishes = message.choices[:], message.ids[:], message.finishes[:]
    end = 0
    for call, count in zip(message.calls[:], message.counts[:], strict=True):
        start, end = end, end + count
        yield call, TokenColumns(choices[start:end], ids[start:end], finishes[start:end])


@lru_cache(_CACHED_TOKENS)
def _plain_token(
    choice: int, id: int, finish: "decode_pb2.EngineToken.Finish.ValueType"
) -> ChoiceToken:
    """Finding a frozen value again is many times faster than making it."""
    return ChoiceToken(choice, Token(id), _FINISH_FROM_WIRE[finish])


def limits_to_wire(limits: DecodeLimits) -> decode_pb2.DecodeLimits:
    return decode_pb2.DecodeLimits(**dataclasses.asdict(limits))


def limits_from_wire(message: decode_pb2.DecodeLimits) -> DecodeLimits:
    return DecodeLimits(
        max_model_len=message.max_model_len,
        max_num_seqs=message.max_num_seqs,
        max_num_batched_tokens=message.max_num_batched_tokens,
        block_size=message.block_size,
        num_blocks=message.num_blocks,
        window_bytes=message.window_bytes,
        cross_packing=message.cross_packing or 1,
        state_blocks=message.state_blocks,
        sliding_window=message.sliding_window,
        sliding_blocks=message.sliding_blocks,
        bidirectional_spans=message.bidirectional_spans,
        can_pool=message.can_pool,
    )
