"""What the operator and a request ask for their media, and what can be refused unseen."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel

from tectum.gateway.request import GenerationOptions, GenerationRequest, MediaIo, validating
from tectum.models.planner import MediaKind, Planner
from tectum.runtime.errors import InvalidRequest, StartupError
from tectum.runtime.settings import Settings

_DEFAULT_LIMIT_PER_PROMPT = 999


class MediaOptions:
    def __init__(self, planner: Planner[Any], settings: Settings) -> None:
        self.planner = planner
        self._limit_per_prompt = settings.limit_mm_per_prompt or {}
        try:
            with validating("--mm-processor-kwargs"):
                self._default_kwargs = _overridden(
                    planner.default_options, settings.mm_processor_kwargs or {}
                )
            with validating("--media-io-kwargs"):
                self.video_io = MediaIo.model_validate(settings.media_io_kwargs or {}).video
        except InvalidRequest as error:
            raise StartupError(str(error)) from None

    def check(self, request: GenerationRequest) -> None:
        """Refuse what can be refused before anything is fetched."""
        self.processor_kwargs(request.options)
        for kind, count in Counter(part.kind for part in request.prompt.media).items():
            if kind not in self.planner.unit_tokens:
                raise InvalidRequest(f"this model does not take {kind}")
            limit = self._limit_per_prompt.get(kind, _DEFAULT_LIMIT_PER_PROMPT)
            if count > limit:
                raise InvalidRequest(
                    f"the request has {count} {kind}s, over the limit of {limit} "
                    "(--limit-mm-per-prompt)"
                )

    def processor_kwargs(self, options: GenerationOptions) -> BaseModel:
        with validating("mm_processor_kwargs"):
            return _overridden(self._default_kwargs, options.mm_processor_kwargs)


@contextmanager
def errors_name_item(number: int, kind: MediaKind) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"media item {number} ({kind}): {error}") from None


def _overridden(defaults: BaseModel, overrides: Mapping[str, Any]) -> BaseModel:
    return defaults.model_validate({**defaults.model_dump(), **overrides})
