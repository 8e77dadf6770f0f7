import json
import math
import subprocess

import pytest

from tectum.bench.report import figures
from tectum.bench.results import Goal, Level, LiveFigures, Percentiles, Run
from tectum.bench.targets import Sample
from tectum.runtime.addresses import free_ports
from tests.support.media import image_part, picture, user
from tests.support.server import TECTUM


def bench(*flags):
    return subprocess.run([TECTUM, "bench", *map(str, flags)], capture_output=True, text=True)


def test_the_figures_follow_from_the_times():
    samples = [
        Sample(0, [1, 3], 3, 10, 3),
        Sample(1, [4, 5, 6], 6, 20, 3),  # Its first token is late.
        Sample(2, [3, 6, 9], 9, 30, 3),  # Its tokens are far apart.
        Sample(3, [4], 10, error="broken"),
    ]
    level = Level.of(4, samples, Goal(first_token=2, between_tokens=1.5))
    assert (level.answered, level.failed, level.errors) == (3, 1, {"broken": 1})
    assert (level.first_token.p50, level.first_token.p90) == (1, pytest.approx(2.6))
    assert (level.between_tokens.p50, level.between_chunks.p50, level.between_chunks.p99) == (
        1,
        2,
        3,
    )
    assert (level.tokens_per_second, level.requests_per_second, level.goodput) == (0.9, 0.3, 0.1)


def test_a_users_own_requests_are_replayed_from_a_cold_cache_at_each_level(tiny_server, tmp_path):
    chat = {"messages": [user(image_part(picture(0)), "What?")], "ignore_eos": True}
    completion = {"prompt": "Once upon a time " * 9, "max_tokens": 2, "ignore_eos": True}
    lines = [chat, {"custom_id": "1", "url": "/v1/completions", "body": completion}]
    file, saved = tmp_path / "mine.jsonl", tmp_path / "run.json"
    file.write_text("\r\n\r\n".join(map(json.dumps, lines)), "utf-16")
    flags = [f"--url={tiny_server.url}", f"--replay={file}", "--output-tokens=5"]
    with tiny_server.counting() as rise:
        result = bench(*flags, "--concurrency=1,2", f"--json={saved}")
    assert "replay of mine.jsonl" in result.stdout, result.stderr
    assert [level.answered for level in Run.read(saved).levels] == [2, 2]
    assert rise["tectum_tokens_total:completion"] == 5 + 2 * (5 + 2)
    assert rise["tectum_prefix_cache_tokens_total:hit"] == 0

    file.write_text(json.dumps({"url": "/v1/embeddings", "body": {}}))
    assert "mine.jsonl, line 1: only /v1/chat/completions and" in bench(*flags).stderr


def test_runs_over_both_apis_are_saved_compared_and_plotted(tiny_server, tmp_path):
    files = [tmp_path / "http.json", tmp_path / "grpc.json"]
    targets = [f"--url={tiny_server.url}/v1", f"--grpc={tiny_server.address}"]
    for target, file in zip(targets, files, strict=True):
        with tiny_server.counting() as rise:
            result = bench(
                target,
                "--concurrency=3,1",
                "--requests=5",
                "--output-tokens=6",
                f"--json={file}",
                "--label=[red]$a_$",
            )
        assert result.returncode == 0, result.stderr
        levels = json.loads(file.read_text())["levels"]
        assert [(level["load"], level["answered"]) for level in levels] == [(1, 5), (3, 5)]
        assert rise["tectum_tokens_total:completion"] == 11 * 6
    compared = bench("--compare", *files, f"--plot={tmp_path / 'both.png'}")
    assert compared.stdout.count("[red]$a_$: text") == 2
    assert "5 (1.00x)" in compared.stdout
    assert (tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")


def test_a_wide_table_keeps_every_figure_in_a_file(tmp_path):
    samples = [Sample(0, [1, 3], 3, 12345, 3)]
    levels = [Level.of(load, samples, Goal(first_token=2, between_tokens=2)) for load in range(16)]
    run = Run(
        label="wide",
        workload="text",
        prompt_words=1,
        output_tokens=3,
        swept="concurrency",
        goal=Goal(first_token=2, between_tokens=2),
        levels=levels,
    )
    (file := tmp_path / "run.json").write_text(run.model_dump_json())
    assert bench("--compare", file, file).stdout.count("12345 (1.00x)") == 16


@pytest.mark.parametrize(
    ("workload", "units", "note"),
    [
        ("photo", 3 * 13, ""),
        ("repeated-photo", 13, ""),
        ("sliding-video", 16 + 2 * 2, "These clips are lossless"),
        ("reencoded-video", 3 * 16, "they share no frames"),
        ("video-ranges", 16 + 2 * 2, "ranges of one lossy recording"),
    ],
)
def test_each_workload_repeats_only_what_it_means_to(tiny_server, workload, units, note):
    with tiny_server.counting() as rise:
        result = bench(
            f"--url={tiny_server.url}",
            f"--workload={workload}",
            "--rate=50",
            "--requests=2",
            "--output-tokens=2",
        )
    assert result.returncode == 0, result.stdout + result.stderr
    assert rise["tectum_encoder_units_total:miss"] == units
    assert note in " ".join(result.stdout.split())


def test_live_questions_are_compared_with_the_same_frames_sent_cold(tiny_server, tmp_path):
    saved = tmp_path / "run.json"
    flags = ["--window-frames=4", "--requests=2", "--output-tokens=2", f"--json={saved}"]
    with tiny_server.counting() as rise:
        result = bench(f"--grpc={tiny_server.address}", "--workload=live", *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    (level,) = Run.read(saved).levels
    # Four frames fill the window, and after it has dropped half, two fill it again.
    assert (level.answered, level.live.frames_kept, level.live.frames_sent) == (2, 4 + 2, 77)
    assert None not in (level.live.cold_images_first_token, level.live.cold_clip_first_token)
    # Each cold request encodes its whole window. The warm-up has a window of one frame.
    assert rise["tectum_encoder_units_total:miss"] == 3 * 1 + (4 + 2) + 2 * 2 * 4
    assert "First token p50 / cold clip" in bench("--compare", saved).stdout


def test_the_live_ratios_follow_from_the_times():
    level = Level.of(1, [Sample(0, [0.5], 1, 10, 1)], Goal(first_token=1, between_tokens=1))
    level.live = LiveFigures(
        window_frames=16,
        frames_sent=200,
        frames_kept=20,
        cold_images_first_token=Percentiles.of([8, 10, 30]),
        cold_clip_first_token=None,
    )
    named = figures(level)
    assert (named["Frames kept, %"], named["First token p50 / cold images"]) == (10, 0.05)
    assert math.isnan(named["First token p50 / cold clip"])


def test_what_cannot_be_measured_is_refused_with_the_cause(tiny_server, tmp_path):
    (tmp_path / "other.json").write_text("{}")
    for flags, cause in [
        ([f"--url=http://127.0.0.1:{free_ports(1)[0]}"], "ConnectError"),
        ([f"--grpc={tiny_server.address}", "--model=other"], "'other' is not served"),
        ([f"--url={tiny_server.url}", "--output-tokens=9999"], "--max-model-len"),
        (["--workload=live"], "needs --grpc"),
        (["--workload=live", f"--grpc={tiny_server.address}", "--rate=1"], "takes no --rate"),
        (["--workload=live", f"--grpc=127.0.0.1:{free_ports(1)[0]}"], "failed to connect"),
        (["--concurrency=1,0"], "from 1 to 4096"),
        ([f"--plot={tmp_path / 'missing/a.png'}"], "a folder that exists"),
        (["--compare", tmp_path / "other.json"], "was not saved by"),
    ]:
        result = bench(*flags)
        assert (result.returncode > 0, cause in result.stderr, "Traceback" in result.stderr) == (
            True,
            True,
            False,
        ), result.stderr
