"""What transformers makes of the same conversation, for tests to compare with."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.video_utils import VideoMetadata

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tests.support import media

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Modalities:
    images: bool = False
    video_fps: float | None = None  # The rate that video is sampled at by default, if it is taken.


# What each model_type takes. It is stated here, so that a family that lost video would fail.
MODALITIES = {
    "gemma3": Modalities(images=True),
    "gemma3_text": Modalities(),
    "gemma4": Modalities(images=True, video_fps=1),
    "gemma4_text": Modalities(),
    "glm_ocr": Modalities(images=True),
    "idefics3": Modalities(images=True),
    "llama": Modalities(),
    "llava_next_video": Modalities(images=True, video_fps=1),
    "mistral": Modalities(),
    "mllama": Modalities(images=True),
    "opt": Modalities(),
    "qwen2": Modalities(),
    "qwen2_5_vl": Modalities(images=True, video_fps=2),
    "qwen2_vl": Modalities(images=True, video_fps=2),
    "qwen3": Modalities(),
    "qwen3_5": Modalities(images=True, video_fps=2),
    "qwen3_5_moe": Modalities(images=True, video_fps=2),
    "qwen3_5_moe_text": Modalities(),
    "qwen3_5_text": Modalities(),
    "qwen3_moe": Modalities(),
    "qwen3_vl": Modalities(images=True, video_fps=2),
    "qwen3_vl_moe": Modalities(images=True, video_fps=2),
    "smolvlm": Modalities(images=True, video_fps=1),
}


@dataclass(frozen=True)
class Case:
    """One user turn. A part is text, an image, or a list of scenes, `fps` to a second."""

    parts: tuple
    processor_kwargs: dict = field(default_factory=dict)
    fps: float = 1

    @property
    def images(self):
        return [part for part in self.parts if isinstance(part, Image.Image)]

    @property
    def videos(self):
        return [part for part in self.parts if isinstance(part, list)]

    @cached_property
    def message(self):
        encoders = {
            str: str,
            list: lambda scenes: media.video_part(media.clip(scenes, 4 * self.fps)),
        }
        return media.user(*(encoders.get(type(p), media.image_part)(p) for p in self.parts))

    def ask(self, server, **options):
        return server.chat(
            self.message, mm_processor_kwargs=self.processor_kwargs, repetition_penalty=1, **options
        )


def standard_cases(reference, first, second, scenes):
    """Each mix of media that the model takes, from two images of different shapes and a clip."""
    cases = {"text": ("Why is the sky blue? Give 3  reasons.",)}
    if reference.takes.images:
        cases["image"] = (first, "Describe the picture.")
        cases["two images"] = ("Compare", first, "with", second, "now.")
    if reference.takes.video_fps:
        cases["video"] = (scenes, "What happens?")
        cases["video and image"] = (scenes, "and", second, "What happens?")
    fps = reference.takes.video_fps or 1
    return {name: Case(parts, fps=fps) for name, parts in cases.items()}


class Reference:
    def __init__(self, model):
        self.ours = RegisteredModel(Checkpoint.find(str(model), with_weights=True))
        self.folder = self.ours.checkpoint.folder
        config = json.loads((self.folder / "config.json").read_text())
        self.takes = MODALITIES[config["model_type"]]
        auto = transformers.AutoProcessor if self.takes.images else transformers.AutoTokenizer
        self.processor = auto.from_pretrained(self.folder)

    def model(self, dtype=torch.float32):
        auto = (
            transformers.AutoModelForImageTextToText
            if self.takes.images
            else transformers.AutoModelForCausalLM
        )
        return auto.from_pretrained(self.folder, dtype=dtype)

    def text(self, case):
        kinds = {str: "text", list: "video"}
        content = [{"type": kinds.get(type(p), "image"), "text": p} for p in case.parts]
        conversation = [
            {"role": "user", "content": content if self.takes.images else case.parts[0]}
        ]
        return self.processor.apply_chat_template(
            conversation, add_generation_prompt=True, tokenize=False
        )

    def processed(self, case, text=None):
        """transformers' own token ids and pixels, from the original media."""
        text, inputs = text or self.text(case), {}
        bos = self.processor.tokenizer.bos_token if self.takes.images else ""
        if case.images:
            inputs = {"images": [case.images], "images_kwargs": dict(case.processor_kwargs)}
        for scenes in case.videos:
            count = len(scenes)
            timing = VideoMetadata(
                count, case.fps, duration=count / case.fps, frames_indices=[*range(count)]
            )
            settings = {"video_metadata": [[timing]], "do_sample_frames": False}
            inputs |= {"videos": [[np.stack(scenes)]], "videos_kwargs": settings}
        adds_bos = bool(bos) and not text.startswith(bos)
        inputs = self.processor(
            text=text, **inputs, add_special_tokens=adds_bos, return_tensors="pt"
        )
        if case.images and case.videos and "pixel_values_videos" not in inputs:
            # SmolVLM's processor puts both kinds under one name, and keeps only the video's.
            alone = [
                self.processed(replace(case, parts=(part,)))
                for part in case.parts
                if not isinstance(part, str)
            ]
            for name in ("pixel_values", "pixel_attention_mask"):
                inputs[name] = torch.cat([one[name].to(inputs[name].dtype) for one in alone], dim=1)
        return {name: value for name, value in inputs.items() if name != "video_metadata"}

    def inputs(self, case, text=None):
        """The same, but with Pillow doing the resampling, as it does in Tectum.

        Sizes, tiles, crops and padding are still transformers' own.
        """
        with mock.patch("torchvision.transforms.v2.functional.resize", _resize_with_pillow):
            return self.processed(case, text)


def _resize_with_pillow(images, size, interpolation, antialias):
    is_pillows = isinstance(interpolation, int)
    resample = (
        Image.Resampling(interpolation) if is_pillows else Image.Resampling[interpolation.name]
    )
    planes = images.reshape(-1, *images.shape[-2:]).numpy()
    resized = [
        Image.fromarray(plane).resize(tuple(map(int, size))[::-1], resample) for plane in planes
    ]
    return torch.from_numpy(np.stack(resized)).view(*images.shape[:-2], *size)


@dataclass(frozen=True)
class Greedy:
    prompt_token_ids: list
    token_ids: list
    logits: torch.Tensor

    @property
    def logprobs(self):
        return self.logits.log_softmax(dim=1)[range(len(self.token_ids)), self.token_ids]

    def assert_matches(self, answer):
        assert answer.prompt_token_ids == self.prompt_token_ids
        assert answer.token_ids == self.token_ids
        np.testing.assert_allclose(answer.logprobs, self.logprobs, rtol=0, atol=TOLERANCE)
        entries = answer.choices[0]["logprobs"]["content"]
        top = [[other["logprob"] for other in entry["top_logprobs"]] for entry in entries]
        expected = self.logits.log_softmax(dim=1).topk(len(top[0])).values
        np.testing.assert_allclose(top, expected, rtol=0, atol=TOLERANCE)

    def assert_matches_output(self, output):
        """For an answer from the Python client."""
        (choice,) = output.outputs
        assert (output.prompt_token_ids, choice.token_ids) == (
            self.prompt_token_ids,
            self.token_ids,
        )
        ours = [
            entry[i].logprob for entry, i in zip(choice.logprobs, choice.token_ids, strict=True)
        ]
        np.testing.assert_allclose(ours, self.logprobs, rtol=0, atol=TOLERANCE)


def greedy(model, inputs, tokens, forced=None, **options):
    """Exactly `tokens` greedy or `forced` tokens, with the logits behind them."""
    if forced:
        length = inputs["input_ids"].shape[1]
        options["prefix_allowed_tokens_fn"] = lambda _, ids: [forced[len(ids) - length]]
    output = model.generate(
        **{"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs,
        **{"repetition_penalty": 1.0, "eos_token_id": None} | options,
        max_new_tokens=tokens,
        do_sample=False,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = output.sequences[0].tolist()
    return Greedy(ids[:-tokens], ids[-tokens:], torch.cat(output.logits).float())


def prefilled_logits(model, inputs, answer):
    """The logits before each token of `answer`, from one pass over all of it."""
    fed = torch.tensor([answer[:-1]])
    config = model.config
    is_media = torch.zeros_like(fed, dtype=torch.bool)
    for kind in ("image", "video"):
        is_media |= fed == getattr(config, f"{kind}_token_id", -1)
    filler = {"input_ids": fed * ~is_media, "attention_mask": fed * 0 + 1}
    filler |= dict.fromkeys(["mm_token_type_ids", "token_type_ids"], fed * 0)
    inputs = {
        name: torch.cat([value, filler[name]], 1) if name in filler else value
        for name, value in inputs.items()
    }

    # A random model may answer with the image token, which in input_ids would call for an image.
    def embed_answer(table, _, embeddings):
        if config.model_type != "gemma4":  # It embeds such a token as its pad token, 0, anyway.
            embeddings[:, -fed.shape[1] :] = table.forward(fed)

    with torch.no_grad(), model.get_input_embeddings().register_forward_hook(embed_answer):
        return model(**inputs).logits[0, -len(answer) :].float()


def error_ratios(ours, theirs, exact):
    """Our error over transformers', as root mean square and as the largest."""
    return [((ours - exact).norm(p) / (theirs - exact).norm(p)).item() for p in (2, torch.inf)]
