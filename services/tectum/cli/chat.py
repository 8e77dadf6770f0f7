"""`tectum chat`: one question to a running server, with the answer streamed to the terminal.

A model's thinking goes to stderr, so that a pipe gets the answer alone.
"""

import argparse
import sys
import unicodedata
from pathlib import Path
from typing import TextIO

import grpc

from tectum.cli import connect
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import Settings
from tectum.v1 import inference_pb2 as api
from tectum.v1.inference_pb2_grpc import InferenceServiceStub


def chat(arguments: argparse.Namespace, settings: Settings) -> int:
    parts = [_media_part(kind, path) for kind, path in arguments.media]
    try:
        request = api.GenerateRequest(
            messages=[api.Message(role="user", parts=[*parts, api.Part(text=arguments.question)])],
            sampling=api.Sampling(
                max_tokens=arguments.max_tokens,
                temperature=arguments.temperature,
                thinking_token_budget=arguments.thinking_token_budget,
            ),
            separate_reasoning=True,
            reasoning_effort=arguments.reasoning_effort,
        )
    except ValueError as error:
        raise StartupError(f"the question or a number of tokens cannot be sent: {error}") from None
    reasoning, answer = _Paragraph(sys.stderr), _Paragraph(sys.stdout)
    with connect.channel(arguments, settings) as channel:
        try:
            for response in InferenceServiceStub(channel).Generate(
                request, metadata=connect.authorization(settings)
            ):
                reasoning.write(response.reasoning)
                if response.text:
                    reasoning.end()
                    answer.write(response.text)
        except grpc.RpcError as error:
            reasoning.end()
            print(f"tectum chat: {connect.describe_failure(error, settings)}", file=sys.stderr)
            return 1
        finally:
            reasoning.end()
            answer.end()
    return 0


class _Paragraph:
    """Streamed text, without leading blanks, and with a newline at its end if it had any text."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._has_begun = False

    def write(self, text: str) -> None:
        if text := _printable(text if self._has_begun else text.lstrip()):
            self._has_begun = True
            print(text, end="", file=self._file, flush=True)

    def end(self) -> None:
        if self._has_begun:
            self._has_begun = False
            print(file=self._file)


def _media_part(kind: str, path: Path) -> api.Part:
    try:
        media = api.Media(data=path.expanduser().read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read --{kind} {path}: {error.strerror}") from None
    return api.Part(image=media) if kind == "image" else api.Part(video=media)


def _printable(text: str) -> str:
    """A picture can talk a model into writing escape codes, which a terminal would obey."""
    return "".join(c for c in text if c in "\n\t" or unicodedata.category(c) != "Cc")
