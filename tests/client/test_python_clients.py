import asyncio
import gc
import subprocess
import sys
from typing import Annotated, Literal
from unittest.mock import Mock

import grpc
import numpy as np
import PIL.Image
import psutil
import pydantic
import pytest

import tectum
from tectum import LLM, AsyncClient, Client, Image, SamplingParams, StructuredOutputsParams, Video
from tests.support.media import clip, data_url, encode, image_part, user, video_part
from tests.support.media_variants import CLEAN, LOSSLESS_IMAGES, SCENES
from tests.support.server import eventually

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=3)


@pytest.fixture(scope="module")
def client(tiny_server):
    with Client(tiny_server.address) as client:
        yield client


def logprobs(output):
    (choice,) = output.outputs
    return [entry[i].logprob for entry, i in zip(choice.logprobs, choice.token_ids, strict=True)]


def turn(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_an_image_in_any_form_gives_the_answer_that_http_gives(client, tiny_server, tmp_path):
    (path := tmp_path / "sideways.png").write_bytes(data := LOSSLESS_IMAGES["orientation 6"][0])
    expected = tiny_server.chat(user(image_part(CLEAN))).logprobs
    array = np.asarray(CLEAN)
    opened = [
        PIL.Image.open(path),
        tectum.fetch_image(str(path)),
        tectum.fetch_image(data_url(data)),
    ]
    for source in [
        path,
        str(path),
        data,
        data_url(data),
        client.upload(path),
        *opened,
        array,
        array.transpose(2, 0, 1),
    ]:
        assert logprobs(client.chat(turn(Image(source)), GREEDY)) == expected
    assert logprobs(client.chat([user(image_part(CLEAN))], GREEDY)) == expected


def test_a_video_in_any_form_does_too(client, tiny_server):
    expected = tiny_server.chat(user(video_part(SCENES))).logprobs
    for source in [
        clip(SCENES),
        client.upload(clip(SCENES)),
        SCENES,
        np.stack(SCENES),
        [*map(encode, SCENES)],
    ]:
        output = client.chat(turn(Video(source)), GREEDY)
        assert (logprobs(output), output.video_frames) == (expected, [4])


def test_a_files_fps_is_the_rate_at_which_it_is_sampled(client):
    assert client.chat(turn(Video(clip(SCENES), fps=2)), GREEDY).video_frames == [8]


@pytest.mark.parametrize(
    ("video", "frames"),
    [
        (np.stack(SCENES), [4]),
        (SCENES, [4]),
        ([np.stack(SCENES), np.stack(SCENES[:2])], [4, 2]),
        ((np.stack(SCENES), {"fps": 30, "frames_indices": [0, 15, 30, 45]}), [4]),
    ],
)
def test_multi_modal_data_takes_videos_as_vllm_does(client, video, frames):
    prompt = {"prompt": "<video>" * len(frames), "multi_modal_data": {"video": video}}
    assert client.generate(prompt, GREEDY).video_frames == frames


def test_outputs_have_vllms_shape(client):
    output = client.generate(
        "Once upon a", SamplingParams(n=2, seed=1, logprobs=2, prompt_logprobs=0, ignore_eos=True)
    )
    assert (output.prompt, output.finished) == ("Once upon a", True)
    assert client.detokenize(output.prompt_token_ids) == output.prompt
    assert client.tokenize(output.prompt) == output.prompt_token_ids
    assert [entry and [*entry] for entry in output.prompt_logprobs] == [
        None,
        *([i] for i in output.prompt_token_ids[1:]),
    ]
    for index, choice in enumerate(output.outputs):
        assert (choice.index, choice.finish_reason, len(choice.token_ids)) == (index, "length", 16)
        chosen = [
            entry[i].logprob for entry, i in zip(choice.logprobs, choice.token_ids, strict=True)
        ]
        assert choice.cumulative_logprob == pytest.approx(sum(chosen))
        assert {1, 2} <= {entry.rank for entry in choice.logprobs[0].values()}


def test_structured_outputs_and_tools_work_over_grpc(client):
    schema = {
        "type": "object",
        "properties": {"on": {"const": True}},
        "required": ["on"],
        "additionalProperties": False,
    }
    structured = SamplingParams(structured_outputs=StructuredOutputsParams(json=schema))
    assert client.generate("Hi", structured).outputs[0].text == '{"on": true}'
    lenient = StructuredOutputsParams(
        json=schema | {"propertyNames": {"enum": ["on"]}}, strict=False
    )
    (choice,) = client.generate("Hi", SamplingParams(structured_outputs=lenient)).outputs
    assert choice.text == '{"on": true}'
    tool = {"type": "function", "function": {"name": "lamp", "parameters": schema}}
    (choice,) = client.chat(turn("Hi"), tools=[tool], tool_choice=tool).outputs
    assert [(call.name, call.arguments) for call in choice.tool_calls] == [("lamp", '{"on": true}')]
    assert (choice.text, choice.finish_reason) == ("", "tool_calls")


def test_errors_are_typed(client):
    with pytest.raises(tectum.NotFound, match="'other' is not served"):
        client.generate("Hi", model="other")
    with pytest.raises(tectum.InvalidRequest, match="top_p is 2"):
        client.generate("Hi", SamplingParams(top_p=2))
    with pytest.raises(tectum.InvalidRequest, match="not float64"):
        client.chat(turn(Image(np.zeros((4, 4, 3)))))
    with pytest.raises(tectum.InvalidRequest, match="audio is not served"):
        client.generate({"prompt": "Hi", "multi_modal_data": {"audio": b""}})


def test_the_async_client_answers_alike_and_cancels(client, tiny_server):
    async def use():
        async with AsyncClient(tiny_server.address) as other:
            url = await other.upload(encode(CLEAN))
            answers = await asyncio.gather(
                other.chat(turn(Image(url)), GREEDY), other.generate("Hi", GREEDY)
            )
            assert await other.detokenize(await other.tokenize("Hi")) == "Hi"
            assert [model.id for model in await other.models()] == ["tiny"]
            stream = other.stream_chat(
                turn("Hi"), SamplingParams(n=32, max_tokens=None, ignore_eos=True)
            )
            await anext(stream)
            await stream.aclose()
            await asyncio.to_thread(tiny_server.wait_until_nothing_is_held)
            return answers

    expected = [client.chat(turn(CLEAN), GREEDY), client.generate("Hi", GREEDY)]
    assert [*map(logprobs, asyncio.run(use()))] == [*map(logprobs, expected)]


def descendants(before, pid=None):
    return set(psutil.Process(pid).children(recursive=True)) - before


def all_end(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(has_ended, processes)))


def test_llm_takes_flags_keeps_order_and_ends_with_its_object(tiny_llama):
    before = descendants(set())
    llm = LLM(
        tiny_llama,
        max_num_seqs=2,
        max_queued_requests=1,
        trust_remote_code=True,
        limit_mm_per_prompt={"image": 1},
        api_key=["first", "second"],
        media_proxy="http://me:hidden@127.0.0.1:9",
    )
    processes, prompts = descendants(before), [f"Number {number}" for number in range(12)]
    command_lines = " ".join(word for process in processes for word in process.cmdline())
    assert "second" not in command_lines.replace("seconds", "")
    assert "hidden" not in command_lines
    assert any("me:hidden" in p.environ().get("TECTUM_MEDIA_PROXY", "") for p in processes)
    outputs = llm.generate(
        prompts, [SamplingParams(max_tokens=n + 1, ignore_eos=True) for n in range(12)]
    )
    assert [(o.prompt, len(o.outputs[0].token_ids)) for o in outputs] == [
        *zip(prompts, range(1, 13), strict=True)
    ]
    assert [len(llm.chat(chats)) for chats in (turn("Hi"), [turn("Hi"), turn("Ho")])] == [1, 2]
    assert [type(one) for one in llm.parse([turn("Hi"), turn("Ho")], Verdict)] == [Verdict] * 2
    vectors = [output.outputs.embedding for output in llm.embed(prompts)]
    assert vectors[5] == llm.embed(prompts[5])[0].outputs.embedding != vectors[6]
    with pytest.raises(tectum.InvalidRequest, match="this model cannot rerank"):
        llm.rerank("Five?", prompts)
    with pytest.raises(tectum.InvalidRequest, match="outside the vocabulary"):
        llm.generate([{"prompt_token_ids": [10**6]}, *prompts])
    del llm
    gc.collect()
    assert len(processes) == 3
    assert all_end(processes)


def test_llms_processes_end_when_the_program_is_killed(tiny_llama):
    program = "import sys, tectum; llm = tectum.LLM(sys.argv[1]); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", program, tiny_llama], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        owner.stdout.readline()
        processes = descendants(set(), owner.pid)
        owner.kill()
    assert len(processes) == 3
    assert all_end(processes)


def test_llm_says_why_it_could_not_start(tiny_llama):
    with pytest.raises(tectum.StartupError, match="num_speculative_tokens is 0, but must be"):
        LLM(tiny_llama, speculative_config={"method": "ngram", "num_speculative_tokens": 0})


class Verdict(pydantic.BaseModel):
    wet: bool
    colours: set[Literal["red"]] = pydantic.Field(max_length=1)


def test_parse_returns_the_class_or_says_that_max_tokens_cut_it(client, tiny_server):
    async def parse_async():
        async with AsyncClient(tiny_server.address) as other:
            return await other.parse(turn("Wet?"), Verdict, greedy)

    greedy = SamplingParams(max_tokens=None, temperature=0)
    verdict = client.parse(turn("Wet?"), Verdict, greedy)
    assert (type(verdict), asyncio.run(parse_async())) == (Verdict, verdict)
    with pytest.raises(tectum.TruncatedAnswer, match="max_tokens cut the JSON after 2") as cut:
        client.parse(turn("Wet?"), Verdict, SamplingParams(max_tokens=2))
    assert cut.value.output.text.startswith("{")


def test_parse_says_so_when_the_classs_own_check_fails(client):
    class Never(pydantic.BaseModel):
        wet: Annotated[bool, pydantic.AfterValidator(lambda _: int("neither"))]

    with pytest.raises(tectum.UnparsedAnswer, match="the answer is not a Never") as failure:
        client.parse(turn("Wet?"), Never)
    assert type(failure.value) is tectum.UnparsedAnswer


def test_a_client_pings_so_that_it_notices_a_server_that_has_gone(monkeypatch):
    opened = []
    monkeypatch.setattr(grpc, "insecure_channel", lambda *given: opened.append(given) or Mock())
    Client()
    ((_, options),) = opened
    # The server sends away a client that pings more often than every five seconds.
    assert 5000 < dict(options)["grpc.keepalive_time_ms"] <= 60_000
    assert dict(options)["grpc.http2.max_pings_without_data"] == 0
