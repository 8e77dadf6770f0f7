"""The live workload: questions in sessions, and then the same questions as new requests."""

import asyncio
import io
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from PIL.Image import Image

from tectum.bench.camera import camera_frames
from tectum.bench.media_workloads import picture
from tectum.bench.results import Goal, Level, LiveFigures, Percentiles
from tectum.bench.targets import Sample, time_chat
from tectum.bench.workloads import Message, prose
from tectum.client import (
    AsyncClient,
    AsyncWatchSession,
    InvalidRequest,
    RequestError,
    SamplingParams,
)

_CAMERA_FPS = 2  # It sets only the frames' times. Each is sent as soon as the last has its event.
# Their frames are held until the sessions are over, and each takes long to answer again.
_MOST_COMPARED_WINDOWS = 32
_NO_VIDEO = "this model does not take video"


@dataclass(frozen=True)
class _AskedWindow:
    frames: Sequence[bytes]
    times: Sequence[float]
    question: str

    def as_images(self) -> Message:
        """The ordinary request that has exactly the session's answer."""
        content: list[object] = []
        for frame, seconds in zip(self.frames, self.times, strict=True):
            content += [f"Frame at {seconds:.1f} s:", {"image": frame, "detail": "low"}]
        return {"role": "user", "content": [*content, self.question]}

    def as_clip(self) -> Message:
        return {"role": "user", "content": [{"video": self.frames, "detail": "low"}, self.question]}


@dataclass
class _SessionsSeen:
    """What the sessions of one level have measured so far."""

    questions: list[Sample] = field(default_factory=list)
    windows: list[_AskedWindow] = field(default_factory=list)
    frames_sent: int = 0
    frames_kept: int = 0


class _CameraFeed:
    """Sends a camera to one session, and follows what the session's window holds."""

    def __init__(self, session: AsyncWatchSession, seen: _SessionsSeen, timeout: float) -> None:
        self.window: dict[int, bytes] = {}  # By the frame's index.
        self._session = session
        self._seen = seen
        self._timeout = timeout
        self._camera = enumerate(camera_frames(picture(640, 360), still=36, moving=4))

    async def fill(self, window_frames: int) -> None:
        """Until the window is full, and has a frame that no question has been about."""
        while True:
            held = len(self.window)
            if not await self._send_frame():
                continue
            if len(self.window) == window_frames:
                return
            if len(self.window) <= held < window_frames:
                raise InvalidRequest(
                    f"--window-frames is {window_frames}, but the context holds {held} frames"
                )

    async def _send_frame(self) -> bool:
        """Whether it was kept."""
        index, jpeg = await asyncio.to_thread(_next_jpeg, self._camera)
        async with asyncio.timeout(self._timeout):
            coming = await self._session.send(jpeg, time=index / _CAMERA_FPS)
            event = await coming
        self._seen.frames_sent += 1
        self._seen.frames_kept += event.kept
        if event.kept:
            oldest = event.window_start or 0
            self.window = {i: frame for i, frame in self.window.items() if i >= oldest}
            self.window[index] = jpeg
        return event.kept


@dataclass(frozen=True)
class LiveLoad:
    client: AsyncClient
    model: str
    window_frames: int
    prompt_words: int
    output_tokens: int
    timeout: float
    note_ending: Callable[[], None]

    async def measure(self, sessions: int, questions: int, goal: Goal) -> Level:
        """The new requests come after the sessions are over, so that neither slows the other."""
        seen = _SessionsSeen()
        unasked = iter(range(questions))
        await asyncio.gather(*(self._watch(unasked, seen) for _ in range(min(sessions, questions))))
        images = await self._send_cold([window.as_images() for window in seen.windows], sessions)
        clips = await self._send_cold([window.as_clip() for window in seen.windows], sessions)
        failures = [s for s in [*images, *clips] if s.error and _NO_VIDEO not in s.error]
        live = LiveFigures(
            window_frames=self.window_frames,
            frames_sent=seen.frames_sent,
            frames_kept=seen.frames_kept,
            cold_images_first_token=_first_tokens(images),
            cold_clip_first_token=_first_tokens(clips),
        )
        level = Level.of(sessions, [*seen.questions, *failures], goal)
        return level.model_copy(update={"live": live})

    async def _watch(self, unasked: Iterator[int], seen: _SessionsSeen) -> None:
        """One session. A failure ends it, and leaves its questions to the others."""
        began = time.perf_counter()
        try:
            watching = self.client.watch(window_frames=self.window_frames, model=self.model)
            async with watching as session:
                feed = _CameraFeed(session, seen, self.timeout)
                for _ in unasked:
                    await feed.fill(self.window_frames)
                    async with asyncio.timeout(self.timeout):
                        await self._ask(session, feed, seen)
                    self.note_ending()
            return
        except TimeoutError:
            error = f"no reply in {self.timeout:g} s (--timeout)"
        except RequestError as refusal:
            error = f"{refusal.code}: {refusal}"
        seen.questions.append(Sample(began, ended_at=time.perf_counter(), error=error))

    async def _ask(
        self, session: AsyncWatchSession, feed: _CameraFeed, seen: _SessionsSeen
    ) -> None:
        question = f"{prose(self.prompt_words)} What happens?"
        sampling = SamplingParams(max_tokens=self.output_tokens, temperature=0, ignore_eos=True)
        sample = Sample(time.perf_counter())
        deltas = session.stream_ask(question, sampling)
        async for _ in deltas:
            sample.chunk_times.append(time.perf_counter())
        answer = await deltas.answer()
        sample.ended_at = time.perf_counter()
        sample.prompt_tokens = answer.usage.prompt_tokens
        sample.output_tokens = answer.usage.completion_tokens
        seen.questions.append(sample)
        if len(seen.windows) < _MOST_COMPARED_WINDOWS:
            frames = [feed.window[index] for index in answer.frames]
            seen.windows.append(_AskedWindow(frames, answer.times, question))

    async def _send_cold(self, messages: Sequence[Message], clients: int) -> list[Sample]:
        turns = asyncio.Semaphore(clients)

        async def send(message: Message) -> Sample:
            async with turns:
                sample = Sample(time.perf_counter())
                responses = self.client.stream_chat(
                    [message],
                    SamplingParams(max_tokens=1, temperature=0, ignore_eos=True),
                    model=self.model,
                    cache_salt=secrets.token_hex(8),
                    # The clip has every frame of the window, whatever the model's own cap is.
                    media_io_kwargs={"video": {"num_frames": -1}},
                )
                await time_chat(responses, sample)
                sample.ended_at = time.perf_counter()
                return sample

        return await asyncio.gather(*map(send, messages))


def _next_jpeg(camera: Iterator[tuple[int, Image]]) -> tuple[int, bytes]:
    index, frame = next(camera)
    file = io.BytesIO()
    frame.save(file, "JPEG", quality=80)
    return index, file.getvalue()


def _first_tokens(samples: Sequence[Sample]) -> Percentiles | None:
    return Percentiles.of([s.chunk_times[0] - s.sent_at for s in samples if not s.error])
