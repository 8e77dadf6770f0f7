"""`tectum chat`: one question to a running server, with the answer streamed to the terminal."""

import argparse
import sys
import unicodedata
from pathlib import Path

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
                max_tokens=arguments.max_tokens, temperature=arguments.temperature
            ),
        )
    except ValueError as error:
        raise StartupError(f"the question or --max-tokens cannot be sent: {error}") from None
    begun = False
    with connect.channel(arguments, settings) as channel:
        try:
            for response in InferenceServiceStub(channel).Generate(
                request, metadata=connect.authorization(settings)
            ):
                text = _printable(response.text if begun else response.text.lstrip())
                begun = begun or bool(text)
                print(text, end="", flush=True)
        except grpc.RpcError as error:
            print(f"tectum chat: {connect.describe_failure(error, settings)}", file=sys.stderr)
            return 1
        finally:
            if begun:
                print()
    return 0


def _media_part(kind: str, path: Path) -> api.Part:
    try:
        media = api.Media(data=path.expanduser().read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read --{kind} {path}: {error.strerror}") from None
    return api.Part(image=media) if kind == "image" else api.Part(video=media)


def _printable(text: str) -> str:
    """A picture can talk a model into writing escape codes, which a terminal would obey."""
    return "".join(c for c in text if c in "\n\t" or unicodedata.category(c) != "Cc")
