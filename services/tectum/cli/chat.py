"""`tectum chat`: a question, or a conversation, with the answers streamed to the terminal.

All but the answers goes to stderr, a model's thinking too, so that a pipe gets the answers alone.
"""

import argparse
import importlib
import io
import json
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import grpc
from google.protobuf.json_format import MessageToDict

from tectum.cli import connect
from tectum.cli.console import printable
from tectum.cli.schemas import asking_for, read_schema
from tectum.client.closed_schemas import closed
from tectum.protocol.media_notes import media_notes
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import Settings
from tectum.v1 import inference_pb2 as api
from tectum.v1.inference_pb2_grpc import InferenceServiceStub

_HELP = (
    "/image FILE, /video FILE and /pdf FILE add a file to the next question. /clear starts again, "
    "and /exit or Ctrl-D ends. Ctrl-C stops an answer."
)


def chat(arguments: argparse.Namespace, settings: Settings) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the locale cannot.
        sys.stdout.reconfigure(errors="backslashreplace")
    with connect.channel(arguments, settings) as channel:
        conversation = _ChatSession(arguments, settings, InferenceServiceStub(channel))
        for kind, path in arguments.media:
            conversation.attach(kind, path, f"--{kind}")
        went_well = arguments.question is None or conversation.ask(arguments.question)
        if arguments.question is None or arguments.interactive:
            went_well &= _converse(conversation)
    return 0 if went_well else 1


class _ChatSession:
    def __init__(
        self, arguments: argparse.Namespace, settings: Settings, stub: InferenceServiceStub
    ) -> None:
        self._arguments = arguments
        self._settings = settings
        self._stub = stub
        self._schema = read_schema(arguments.schema) if arguments.schema else None
        self._history: list[api.Message] = []
        self.attached: list[api.Part] = []  # They go with the next question.

    def attach(self, kind: str, path: Path, option: str) -> None:
        try:
            data = path.expanduser().read_bytes()
        except OSError as error:
            raise StartupError(f"cannot read {option} {path}: {error.strerror}") from None
        if kind == "pdf":
            part = api.Part(document=api.Media(data=data, pages=self._arguments.pages or ""))
        elif kind == "image":
            part = api.Part(image=api.Media(data=data))
        else:
            part = api.Part(video=api.Media(data=data))
        self.attached.append(part)

    def clear(self) -> None:
        self._history, self.attached = [], []

    def ask(self, question: str) -> bool:
        """Whether it was answered. If not, the conversation goes on as if it had not been asked."""
        request = self._request(question)
        self.attached = []
        reasoning, answer = _Paragraph(sys.stderr), _Paragraph(sys.stdout)
        call = self._stub.Generate(request, metadata=connect.authorization(self._settings))
        try:
            for last in call:
                reasoning.write(last.reasoning)
                if last.text:
                    reasoning.end()
                    answer.write(last.text)
        except grpc.RpcError as error:
            reasoning.end()
            _tell(connect.describe_failure(error, self._settings))
            return False
        finally:
            call.cancel()
            reasoning.end()
            answer.end()
        said = api.Message(role="assistant", parts=[api.Part(text=answer.text)])
        self._history += [request.messages[-1], said]
        for note in media_notes(MessageToDict(last.usage, preserving_proto_field_name=True)):
            _tell(note)
        if last.finish_reason != api.FINISH_REASON_LENGTH:
            return True
        _tell(f"the answer was cut after {last.usage.completion_tokens} tokens (--max-tokens)")
        return self._schema is None  # Half of an answer is still of use, but half of JSON is not.

    def _request(self, question: str) -> api.GenerateRequest:
        arguments = self._arguments
        if self._schema is not None:
            question += f"\n{asking_for(self._schema)}"
        try:
            system = api.Message(role="system", parts=[api.Part(text=arguments.system)])
            asked = api.Message(role="user", parts=[*self.attached, api.Part(text=question)])
            structure = api.StructuredOutputs(json=json.dumps(closed(self._schema)))
            return api.GenerateRequest(
                model=arguments.model,
                messages=[*([system] if arguments.system else []), *self._history, asked],
                sampling=api.Sampling(
                    max_tokens=arguments.max_tokens,
                    temperature=arguments.temperature,
                    thinking_token_budget=arguments.thinking_token_budget,
                    structured_outputs=None if self._schema is None else structure,
                ),
                separate_reasoning=True,
                reasoning_effort=arguments.reasoning_effort,
            )
        except ValueError as error:
            raise StartupError(
                f"the question or a number of tokens cannot be sent: {error}"
            ) from None


def _converse(conversation: _ChatSession) -> bool:
    """Returns whether every line went well."""
    went_well = True
    for line in _typed_lines():
        command, _, rest = line.partition(" ")
        try:
            if line in ("/exit", "/quit"):
                break
            if line == "/clear":
                conversation.clear()
            elif line == "/help":
                _tell(_HELP)
            elif command in ("/image", "/video", "/pdf"):
                conversation.attach(command[1:], _typed_path(rest.strip()), command)
            elif line:
                went_well &= conversation.ask(line)
        except StartupError as error:
            _tell(str(error))
            went_well = False
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
    if conversation.attached:
        _tell("no question came after the last file, so it was not sent")
        return False
    return went_well


def _typed_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.removeprefix("\ufeff").strip() for line in sys.stdin)
        return
    importlib.import_module("readline")  # Importing it gives `input` line editing and a history.
    _tell(_HELP)
    while True:
        try:
            yield input("> " if sys.stdout.isatty() else "").strip()
        except EOFError:
            print(file=sys.stderr)
            return


def _typed_path(text: str) -> Path:
    """A file that is dropped on a terminal comes in quotes, or with backslashes before blanks."""
    try:
        words = shlex.split(text)
    except ValueError:
        words = []
    is_quoted = len(words) == 1 and not Path(text).expanduser().exists()
    return Path(words[0] if is_quoted else text)


def _tell(message: str) -> None:
    print(f"tectum chat: {message}", file=sys.stderr)


class _Paragraph:
    """Streamed text, without leading blanks, and with a newline at its end if it had any text."""

    def __init__(self, file: TextIO) -> None:
        self.text = ""  # As the model wrote it.
        self._file = file
        self._has_begun = False

    def write(self, text: str) -> None:
        self.text += text
        if text := printable(text if self._has_begun else text.lstrip()):
            self._has_begun = True
            print(text, end="", file=self._file, flush=True)

    def end(self) -> None:
        if self._has_begun:
            self._has_begun = False
            print(file=self._file)
