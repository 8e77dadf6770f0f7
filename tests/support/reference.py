"""What transformers makes of the same conversation, for tests to compare with."""

from dataclasses import dataclass, field

import numpy as np
import torch
import transformers
from PIL.Image import Image
from transformers.video_utils import VideoMetadata

from tectum.models.checkpoint import Checkpoint
from tectum.models.planner import Clip, Cut
from tectum.models.registry import Model
from tests.support import media


@dataclass(frozen=True)
class Case:
    """One user turn. A part is text, an image, or a list of scenes that last a second each."""

    parts: tuple
    processor_kwargs: dict = field(default_factory=dict)

    def ask(self, server, **options):
        encoders = {str: str, list: media.video_part}
        parts = [encoders.get(type(part), media.image_part)(part) for part in self.parts]
        return server.chat(media.user(*parts), mm_processor_kwargs=self.processor_kwargs, **options)


class Reference:
    def __init__(self, model):
        self.ours = Model(Checkpoint.find(str(model), with_weights=True))
        self.folder = self.ours.checkpoint.folder
        self.planner = self.ours.load_planner()
        self.processor = transformers.AutoProcessor.from_pretrained(self.folder)

    def model(self, dtype=torch.float32):
        return transformers.AutoModelForImageTextToText.from_pretrained(self.folder, dtype=dtype)

    def processed(self, case):
        """transformers' own token ids and pixels, from the original media."""
        kinds = {str: "text", list: "video"}
        content = [{"type": kinds.get(type(p), "image"), "text": p} for p in case.parts]
        conversation = [{"role": "user", "content": content}]
        text = self.processor.apply_chat_template(conversation, add_generation_prompt=True)
        inputs = {}
        if images := [part for part in case.parts if isinstance(part, Image)]:
            inputs = {"images": [images], "images_kwargs": dict(case.processor_kwargs)}
        for scenes in (part for part in case.parts if isinstance(part, list)):
            count = len(scenes)
            timing = VideoMetadata(count, fps=1, duration=count, frames_indices=list(range(count)))
            inputs |= {"videos": [[np.stack(scenes)]], "video_metadata": [[timing]]}
        return self.processor(text=text, **inputs, return_tensors="pt")

    def our_tiles(self, case):
        """Tectum's resized pixels, as [1, height, width, RGB] arrays."""
        defaults = self.planner.default_options
        options = defaults.model_validate(defaults.model_dump() | case.processor_kwargs)
        pieces = []
        for part in case.parts:
            if isinstance(part, Image):
                pieces += self.planner.cut_image(part, options)
            elif isinstance(part, list):
                pieces += self.planner.cut_video(
                    Clip(range(len(part)), len(part), iter(part)), options
                )
        return [piece.pixels for piece in pieces if isinstance(piece, Cut)]

    def inputs(self, case):
        """transformers' token ids, with Tectum's resized pixels normalized by transformers."""
        inputs = {"input_ids": self.processed(case)["input_ids"]}
        if tiles := [tile[0].copy() for tile in self.our_tiles(case)]:
            inputs["pixel_values"] = self.processor.image_processor(
                [tiles], do_resize=False, do_image_splitting=False, return_tensors="pt"
            )["pixel_values"]
        return inputs


@dataclass(frozen=True)
class Greedy:
    prompt_token_ids: list
    token_ids: list
    logits: torch.Tensor

    def assert_matches(self, answer):
        assert answer.prompt_token_ids == self.prompt_token_ids
        assert answer.token_ids == self.token_ids
        logprobs = self.logits.log_softmax(dim=1)
        chosen = logprobs[range(len(self.token_ids)), self.token_ids]
        np.testing.assert_allclose(answer.logprobs, chosen, rtol=0, atol=1e-3)
        entries = answer.choices[0]["logprobs"]["content"]
        top = [[other["logprob"] for other in entry["top_logprobs"]] for entry in entries]
        np.testing.assert_allclose(top, logprobs.topk(len(top[0])).values, rtol=0, atol=1e-3)


def greedy(model, inputs, tokens):
    """Exactly `tokens` greedy tokens, whatever they are, with the logits behind them."""
    output = model.generate(
        **inputs,
        attention_mask=torch.ones_like(inputs["input_ids"]),
        max_new_tokens=tokens,
        do_sample=False,
        eos_token_id=None,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = output.sequences[0].tolist()
    return Greedy(ids[:-tokens], ids[-tokens:], torch.cat(output.logits))
