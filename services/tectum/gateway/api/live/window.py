"""A session's recent frames, and the ordinary chat request that they stand for."""

from dataclasses import dataclass, replace

from tectum.gateway.api.live.messages import Ask, Start
from tectum.gateway.prompt.renderer import PromptRenderer, RenderedRequest
from tectum.gateway.request import (
    Conversation,
    GenerationRequest,
    MediaPart,
    Message,
    source_bytes,
)
from tectum.models.planner import MediaKind


@dataclass(frozen=True, slots=True)
class KeptFrame:
    index: int
    time: float
    part: MediaPart
    source_hash: bytes


@dataclass(frozen=True, slots=True, eq=False)
class Window:
    frames: tuple[KeptFrame, ...] = ()

    @property
    def nbytes(self) -> int:
        return sum(source_bytes(frame.part.source) for frame in self.frames)

    @property
    def times(self) -> list[float]:
        return [frame.time for frame in self.frames]

    def hopped(self) -> "Window":
        """Without the older half of the frames before the newest.

        Dropping even one frame changes the prefix of all the others, which must then be prefilled
        again. By halves, each frame is prefilled about twice in all.
        """
        return Window(self.frames[max(1, (len(self.frames) - 1) // 2) :])


def chat_request(start: Start, times: list[float], ask: Ask | None) -> GenerationRequest:
    """Its images are empty, because rendering needs none of their bytes, and may run in a worker.

    The frames are images and not a video, whose layout can depend on its length. So the prompt of a
    window begins with the prompt of the window before it.
    """
    no_image = MediaPart(MediaKind.IMAGE, b"")
    parts: list[str | MediaPart] = []
    for time in times:
        parts += [f"Frame at {time:.1f} s:", no_image]
    options, variables = start.options, start.chat_template_kwargs
    if ask:
        parts.append(ask.question.text)
        inherited = start.options.model_fields_set - ask.options.model_fields_set
        options = ask.options.model_copy(update={name: vars(options)[name] for name in inherited})
        variables = variables | ask.chat_template_kwargs
    messages = [Message("user", tuple(parts))]
    if start.window.system:
        messages.insert(0, Message("system", (start.window.system,)))
    return GenerationRequest(Conversation(tuple(messages), chat_template_kwargs=variables), options)


def render(
    request: GenerationRequest, renderer: PromptRenderer, max_model_len: int
) -> RenderedRequest:
    (rendered,) = renderer.render([request], max_model_len)
    return rendered


def with_images(rendered: RenderedRequest, window: Window) -> RenderedRequest:
    return replace(rendered, media=tuple(frame.part for frame in window.frames))
