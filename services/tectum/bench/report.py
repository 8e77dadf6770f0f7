"""Runs as a table, and as a plot."""

import math
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tectum.bench.results import REPLAY, Level, LiveFigures, Percentiles, Run

_PLOTTED = (
    "First token p50, s",
    "First token p99, s",
    "Between tokens p50, ms",
    "Output tokens/s",
    "Requests/s",
    "Goodput, requests/s",
)
# How much a cache can help differs widely among these, which their figures alone do not show.
_WORKLOAD_NOTES = {
    "sliding-video": "These clips are lossless, so each shares 14 of its 16 seconds with the last. "
    "Clips that are compressed again share nothing: see reencoded-video and video-ranges.",
    "reencoded-video": "These clips overlap, but each is compressed on its own, so they share no "
    "frames.",
    "video-ranges": "These are ranges of one lossy recording, so each shares 14 of its 16 seconds "
    "with the last. The server must know a video's start and end.",
    "live": "Each question is about a full window. A cold request has the same frames and "
    "question, and finds nothing in any cache. The rates count the time for sending frames.",
}


def figures(level: Level) -> dict[str, float]:
    named: dict[str, float] = {
        "Answered": level.answered,
        "Failed": level.failed,
        "Prompt tokens": level.mean_prompt_tokens,
    }
    for name, times, unit, scale in [
        ("First token", level.first_token, "s", 1),
        ("Between tokens", level.between_tokens, "ms", 1e3),
        ("Between chunks", level.between_chunks, "ms", 1e3),
    ]:
        for percentile in ("p50", "p90", "p99"):
            named[f"{name} {percentile}, {unit}"] = (
                vars(times)[percentile] * scale if times else math.nan
            )
    named |= {
        "Output tokens/s": level.tokens_per_second,
        "Requests/s": level.requests_per_second,
        "Goodput, requests/s": level.goodput,
    }
    return named | (_live_figures(level.live, level.first_token) if level.live else {})


def _live_figures(live: LiveFigures, first_token: Percentiles | None) -> dict[str, float]:
    named = {
        "Frames in the window": live.window_frames,
        "Frames sent": live.frames_sent,
        "Frames kept, %": 100 * live.frames_kept / (live.frames_sent or math.nan),
    }
    in_session = first_token.p50 if first_token else math.nan
    colds = {"images": live.cold_images_first_token, "clip": live.cold_clip_first_token}
    for form, times in colds.items():
        cold = times.p50 if times else math.nan
        named[f"Cold {form}: first token p50, s"] = cold
        named[f"First token p50 / cold {form}"] = in_session / cold
    return named


def print_tables(runs: Sequence[Run], console: Console) -> None:
    """A table for each run. Each after the first also gives its ratios to the first."""
    first = runs[0]
    for run in runs:
        sizes = f"{run.prompt_words} words in, {run.output_tokens} tokens out"
        is_replay = run.workload.startswith(REPLAY)
        title = f"{run.label}: {run.workload}" + ("" if is_replay else f", {sizes}")
        console.print(Text(title, "bold"))
        if _settings_of(run) != _settings_of(first):
            console.print("Its settings differ from the first run's.", style="yellow")
        baseline = {}
        if run is not first and run.swept == first.swept:
            baseline = {level.load: figures(level) for level in first.levels}
        table = Table(run.swept.capitalize(), box=None, pad_edge=False)
        for level in run.levels:
            table.add_column(f"{level.load:g}", justify="right")
        for name in figures(run.levels[0]):
            cells = [
                _cell(figures(level)[name], baseline.get(level.load, {}).get(name))
                for level in run.levels
            ]
            table.add_row(name, *cells)
        console.print(table)
        if note := _WORKLOAD_NOTES.get(run.workload):
            console.print(Text(note))
        for level in run.levels:
            for error, count in level.errors.items():
                console.print(Text(f"At {level.load:g}, {count} failed: {error!r}", "red"))
        console.print()


def _settings_of(run: Run) -> dict[str, object]:
    return run.model_dump(exclude={"label", "levels"})


def _cell(value: float, baseline: float | None) -> str:
    if math.isnan(value):
        return "-"
    ratio = f" ({value / baseline:.2f}x)" if baseline and not math.isnan(baseline) else ""
    return (f"{value:.0f}" if value >= 1000 else f"{value:.3g}") + ratio


def plot(runs: Sequence[Run], file: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and seldom needed.

    figure = Figure(figsize=(10, 5.5), layout="constrained")
    for name, axes in zip(_PLOTTED, figure.subplots(2, 3).flat, strict=True):
        lines = []
        for run in runs:
            loads = [level.load for level in run.levels]
            lines += axes.plot(loads, [figures(level)[name] for level in run.levels], "o-")
        axes.set(title=name, xlabel=runs[0].swept, ylim=(0, None))
        axes.grid(alpha=0.3)
    labels = [run.label.replace("$", r"\$") for run in runs]  # A $ would begin a formula.
    figure.legend(lines, labels, loc="outside upper center", ncols=4)
    figure.savefig(file)
