"""Each client finishes a turn with an image, in which a tool returns a screenshot."""

import asyncio
import base64
import secrets

import openai
import pytest

from tests.support.media import data_url, encode, picture
from tests.support.texts import xml

each_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
SCHEMA = {"type": "object", "properties": {"window": {"type": "string"}}, "required": ["window"]}
ANSWER = "The mail is open."


class Turn:
    """The model thinks and asks for a screenshot. Once the tool has run, it answers."""

    def __init__(self, model):
        self.photo, self._screenshot = (encode(picture(secrets.randbits(60))) for _ in range(2))
        self.windows = []
        self._model = model
        call = xml("screenshot", {"window": "mail"})
        model.will_write(f"I must look.\n</think>\n\nLooking.\n\n{call}")

    def screenshot(self, window):
        self.windows.append(window)
        self._model.will_write(f"I see.\n</think>\n\n{ANSWER}")
        return self._screenshot


@pytest.fixture
def turn(agent_model):
    turn = Turn(agent_model)
    with agent_model.encoder.counting() as rise:
        yield turn
    assert turn.windows == ["mail"]
    assert rise["tectum_encoder_units_total:miss"] == 2  # The photo, and the screenshot.


@each_way
def test_openai(agent_model, turn, stream):
    def respond():
        tools = [{"type": "function", "name": "screenshot", "parameters": SCHEMA, "strict": False}]
        if not stream:
            return agent_model.openai.responses.create(model="", input=history, tools=tools)
        with agent_model.openai.responses.stream(model="", input=history, tools=tools) as events:
            return events.get_final_response()

    photo = {"type": "input_image", "image_url": data_url(turn.photo), "detail": "auto"}
    history = [{"role": "user", "content": [photo, {"type": "input_text", "text": "Is it open?"}]}]
    first = respond()
    call = first.output[-1]
    assert call.arguments == '{"window": "mail"}'
    screenshot = {"type": "input_image", "image_url": data_url(turn.screenshot("mail"))}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": [screenshot]}
    history += [*first.output, result]
    assert respond().output_text == ANSWER


@each_way
def test_anthropic(agent_model, turn, stream):
    def respond():
        request = {
            "model": "",
            "max_tokens": 400,
            "messages": history,
            "tools": [{"name": "screenshot", "input_schema": SCHEMA}],
            "thinking": {"type": "enabled", "budget_tokens": 200},
        }
        if not stream:
            return agent_model.anthropic.messages.create(**request)
        with agent_model.anthropic.messages.stream(**request) as events:
            return events.get_final_message()

    def image(data):
        encoded = base64.b64encode(data).decode()
        source = {"type": "base64", "media_type": "image/png", "data": encoded}
        return {"type": "image", "source": source}

    history = [{"role": "user", "content": [image(turn.photo), {"type": "text", "text": "Open?"}]}]
    first = respond()
    thought, _, call = first.content
    assert (thought.thinking, first.stop_reason) == ("I must look.", "tool_use")
    content = [image(turn.screenshot(**call.input))]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": content}
    history += [first.to_param(), {"role": "user", "content": [result]}]
    last = respond()
    assert (last.content[-1].text, last.stop_reason) == (ANSWER, "end_turn")


@each_way
def test_the_openai_agents_sdk(agent_model, turn, stream):
    import agents  # It takes seconds, which collecting the other tests should not.

    @agents.function_tool
    def screenshot(window: str) -> agents.ToolOutputImage:
        """Show a window."""
        return agents.ToolOutputImage(image_url=data_url(turn.screenshot(window)))

    async def run():
        async with openai.AsyncOpenAI(
            base_url=agent_model.openai.base_url, api_key=agent_model.key
        ) as client:
            llm = agents.OpenAIResponsesModel("", client)
            agent = agents.Agent("clerk", instructions="Help.", model=llm, tools=[screenshot])
            photo = {"type": "input_image", "image_url": data_url(turn.photo), "detail": "auto"}
            question = [{"role": "user", "content": [photo]}]
            config = agents.RunConfig(tracing_disabled=True)
            if not stream:
                return await agents.Runner.run(agent, question, run_config=config)
            result = agents.Runner.run_streamed(agent, question, run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == ANSWER


@each_way
@pytest.mark.parametrize("api", ["responses", "messages"])
def test_pydantic_ai(agent_model, turn, stream, api):
    import pydantic_ai
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    def screenshot(window: str):
        """Show a window."""
        return pydantic_ai.BinaryContent(turn.screenshot(window), media_type="image/png")

    name = agent_model.openai.models.list().data[0].id
    if api == "responses":
        provider = OpenAIProvider(base_url=f"{agent_model.gateway.url}/v1", api_key=agent_model.key)
        llm = OpenAIResponsesModel(name, provider=provider)
    else:
        provider = AnthropicProvider(base_url=agent_model.gateway.url, api_key=agent_model.key)
        llm = AnthropicModel(name, provider=provider)
    agent = pydantic_ai.Agent(
        llm, instructions="Help.", tools=[screenshot], model_settings={"max_tokens": 400}
    )

    streamed = []

    async def take(context, events):
        streamed.extend([event async for event in events])

    question = [pydantic_ai.BinaryContent(turn.photo, media_type="image/png"), "Is it open?"]
    result = asyncio.run(agent.run(question, event_stream_handler=take if stream else None))
    assert (result.output, bool(streamed)) == (ANSWER, stream)
