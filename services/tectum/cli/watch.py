"""`tectum watch`: timed answers about a camera, a stream or a file. All else goes to stderr."""

import argparse
import io
import json
import math
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from functools import cache, partial
from typing import Any

from google.protobuf.json_format import MessageToDict

from tectum.cli import connect
from tectum.cli.console import printable
from tectum.cli.schemas import asking_for, read_schema
from tectum.client import SamplingParams, StructuredOutputsParams, WatchAnswer, WatchSession
from tectum.client.closed_schemas import closed
from tectum.client.watch_messages import StandingOptions, WatchOptions
from tectum.protocol.media_notes import media_notes
from tectum.runtime.errors import RequestError, StartupError
from tectum.runtime.installation import needs_extra
from tectum.runtime.settings import Settings
from tectum.v1.inference_pb2_grpc import InferenceServiceStub

with needs_extra("watch", "reading video"):
    from tectum.watch.feed import Feed
    from tectum.watch.sources import parse_source
    from tectum.watch.watcher import WatchedQuestion, Watcher

_POSITIVE = ("fps", "max_side", "source_timeout", "every")


def watch(arguments: argparse.Namespace, settings: Settings) -> int:
    for name in _POSITIVE:
        if (value := vars(arguments)[name]) is not None and not 0 < value < math.inf:
            raise StartupError(f"--{name.replace('_', '-')} is {value}; it must be above 0")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the locale cannot.
        sys.stdout.reconfigure(errors="backslashreplace")
    source, question = parse_source(arguments.source), _question(arguments)
    try:
        with Feed(
            source, arguments.fps, arguments.max_side, arguments.source_timeout, _tell
        ) as feed:
            watcher = Watcher(partial(_session, arguments, settings), feed, question, _tell)
            with closing(watcher.answers()) as answers:
                for answer in answers:
                    _show(answer, as_json=arguments.json)
    except RequestError as error:
        raise StartupError(printable(connect.with_hint(str(error), settings))) from None
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would complain of the pipe again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _question(arguments: argparse.Namespace) -> WatchedQuestion:
    text, structure = arguments.question, None
    if arguments.schema:
        schema = read_schema(arguments.schema)
        text += f"\n{asking_for(schema)}"
        structure = StructuredOutputsParams(json=closed(schema))
    seed = arguments.seed
    if seed is None and arguments.only_changes:
        seed = secrets.randbits(31)  # With a seed of its own, a new session would word it anew.
    sampling = SamplingParams(
        max_tokens=arguments.max_tokens,
        temperature=arguments.temperature,
        seed=seed,
        thinking_token_budget=arguments.thinking_token_budget,
        structured_outputs=structure,
    )
    options = StandingOptions(
        every=arguments.every,
        on_change=arguments.on_change or arguments.every is None,
        only_changes=arguments.only_changes,
        reasoning_effort=arguments.reasoning_effort,
    )
    return WatchedQuestion(text, sampling, options)


@contextmanager
def _session(arguments: argparse.Namespace, settings: Settings) -> Iterator[WatchSession]:
    """Each has a channel of its own. One that has failed waits for up to two minutes to retry."""
    options = WatchOptions(
        window_frames=arguments.window_frames,
        min_change=arguments.min_change,
        system=arguments.system,
        low_detail=arguments.detail == "low",
        model=arguments.model,
    )
    with connect.channel(arguments, settings) as channel:
        call = partial(
            InferenceServiceStub(channel).Watch, metadata=connect.authorization(settings)
        )
        with WatchSession(call, options, None, lambda error: _tell(str(error))) as session:
            yield session


def _show(answer: WatchAnswer, *, as_json: bool) -> None:
    usage = MessageToDict(answer.usage, preserving_proto_field_name=True)
    print(_json_line(answer, usage) if as_json else _text_line(answer), flush=True)
    for note in media_notes(usage):
        _tell_once(note)
    if answer.finish_reason == "length":
        _tell_once("an answer was cut short (--max-tokens)")


def _text_line(answer: WatchAnswer) -> str:
    """Later lines are indented, so that a model cannot write what looks like another answer."""
    minutes, seconds = divmod(round(answer.times[-1], 1), 60)
    stamp = f"[{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:04.1f}] "
    return stamp + printable(answer.text).strip().replace("\n", "\n" + " " * len(stamp))


def _json_line(answer: WatchAnswer, usage: dict[str, Any]) -> str:
    return json.dumps(
        {
            "time": answer.times[-1],
            "answered_at": datetime.now().astimezone().isoformat(timespec="milliseconds"),
            "text": answer.text,
            "reasoning": answer.reasoning,
            "finish_reason": answer.finish_reason,
            "times": answer.times,
            "time_to_first_token": answer.time_to_first_token,
            "usage": usage,
        }
    )


def _tell(message: str) -> None:
    # One write, because several threads have things to tell.
    sys.stderr.write(f"tectum watch: {printable(message)}\n")


_tell_once = cache(_tell)
