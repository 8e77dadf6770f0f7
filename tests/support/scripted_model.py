"""Services around a model that writes what a test tells it to, and what a client sees of them."""

import functools
import json
import os
import secrets

import openai

from tests.support import scripted
from tests.support.forked import ForkedServer
from tests.support.grammars import Vocabulary

QUESTION = [{"role": "user", "content": "Is it wet? Do not <think>"}]


class ScriptedModel:
    def __init__(self, folder, scripts, stack, *gateway_flags):
        self._folder, self._scripts, self._stack = folder, scripts, stack
        self._gateway_flags = gateway_flags
        self.vocabulary = Vocabulary(folder)
        self.decode = self.start_decode()
        self.gateway = self.start_gateway([self.decode])
        self._gateways = {}

    def gateway_with(self, parser):
        """Without one, the gateway that goes by the template."""
        if parser is None:
            return self.gateway
        if parser not in self._gateways:
            flag = f"--tool-call-parser={parser}"
            self._gateways[parser] = self.start_gateway([self.decode], flag)
        return self._gateways[parser]

    def start_decode(self, **variables):
        env = os.environ | {"SCRIPTS": str(self._scripts), **variables}
        flags = ["--max-model-len=4096", "--threads=1", "--stream-delay=0"]
        server = ForkedServer("decode", self._folder, *flags, patch=scripted.patch, env=env)
        return self._stack.enter_context(server)

    def start_encoder(self):
        return self._stack.enter_context(ForkedServer("encoder", self._folder)).wait_until_ready()

    def start_gateway(self, pods, *flags):
        flags += self._gateway_flags
        flags += tuple(f"--decode={pod.address}" for pod in pods)
        return self._stack.enter_context(
            ForkedServer("gateway", self._folder, *flags)
        ).wait_until_ready()

    def bytes_of(self, text):
        """A token for each byte, so that tags and characters all arrive in pieces."""
        backend = self.vocabulary.tokenizer.backend
        pieces = (piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text))
        ids = [backend.token_to_id(letter) for letter in "".join(pieces)]
        assert len(ids) == len(text.encode())
        return ids

    def seed_for(self, *outputs):
        """The seed at which the choices are these texts or token ids."""
        seed = secrets.randbits(62)
        self.write_script(seed, *outputs)
        return seed

    def write_script(self, name, *outputs):
        scripts = [self.vocabulary.ids(o) if isinstance(o, str) else o for o in outputs]
        scripts = [[*script, self.vocabulary.eos] for script in scripts]
        (self._scripts / f"{name}.json").write_text(json.dumps(scripts))

    def ask(self, *outputs, gateway=None, tools=openai.omit, **fields):
        """The whole response, once it is known that a stream adds up to the same."""
        client = openai_client(gateway or self.gateway)
        request = {"model": "", "messages": QUESTION, "tools": tools, "n": len(outputs)}
        request |= {"seed": self.seed_for(*outputs), "temperature": 0, "extra_body": fields}
        whole = client.chat.completions.create(**request)
        with client.chat.completions.stream(
            **request, stream_options={"include_usage": True}
        ) as stream:
            self.chunks = [event.chunk for event in stream if event.type == "chunk"]
            joined = stream.current_completion_snapshot
        assert [seen(choice) for choice in joined.choices] == [seen(c) for c in whole.choices]
        assert joined.usage.completion_tokens == whole.usage.completion_tokens
        assert joined.usage.completion_tokens_details == whole.usage.completion_tokens_details
        return whole


@functools.cache
def openai_client(gateway):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0)


def seen(choice):
    """The reasoning, the text, each call's name and arguments, and the finish reason."""
    message = choice.message
    reasoning = message.model_extra.get("reasoning")
    assert reasoning == message.model_extra.get("reasoning_content")
    calls = message.tool_calls or []
    assert all(len(call.id) == 29 and call.type == "function" for call in calls)
    functions = [(call.function.name, call.function.arguments) for call in calls]
    return reasoning, message.content or "", functions, choice.finish_reason


def parsed(functions):
    return [(name, json.loads(arguments)) for name, arguments in functions]


def reasoning_tokens(response):
    return response.usage.completion_tokens_details.reasoning_tokens
