"""Small tokenizers and chat templates with each family's control tokens and habits."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support.published import SHARED_CHECKPOINTS

_CORPUS = ["Describe the picture and the video. What happens in it? Why is the sky blue?"] * 3

_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'text' %}{{ p.text }}{% else %}MEDIA{% endif %}{% endfor %}{% endif %}"
)
QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    + _PARTS.replace("MEDIA", "<|vision_start|><|{{ p.type }}_pad|><|vision_end|>")
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like Qwen3.5-0.8B's own, it opens the thinking itself, and only if it is asked to think.
QWEN3_5_TEMPLATE = QWEN_TEMPLATE + (
    "{% if add_generation_prompt %}"
    "{{ '<think>\\n' if enable_thinking else '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)
LLAMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>"
    + _PARTS.replace("MEDIA", "<|image|>")
    + "<|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>"
)
# Like LLaVA's own, it takes only lists, has no BOS, and puts images before videos before text.
LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}: {% for kind in ['image', 'video', 'text'] %}"
    "{% for p in m.content | selectattr('type', 'equalto', kind) %}"
    "{{ p.text if kind == 'text' else '<' + kind + '>\n' }}{% endfor %}{% endfor %} {% endfor %}"
    "ASSISTANT:"
)
OPT_TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}\n{% endfor %}"


def qwen(folder, template=QWEN_TEMPLATE, more_tokens=()):
    vision = [f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad")]
    tokenizer = _byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *vision])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", *more_tokens])
    return _save(folder, tokenizer, template, eos_token="<|im_end|>")


def qwen3_5(folder):
    """With the published template, if it is at hand."""
    published = SHARED_CHECKPOINTS / "Qwen3.5-0.8B/chat_template.jinja"
    template = published.read_text() if published.is_file() else QWEN3_5_TEMPLATE
    return qwen(folder, template, ["</think>", "<tool_response>", "</tool_response>"])


def llama(folder):
    """The image token comes last, because Mllama keeps it outside the vocabulary."""
    names = ("begin_of_text", "start_header_id", "end_header_id", "eot_id", "python_tag", "image")
    tokenizer = _byte_level([f"<|{name}|>" for name in names])
    return _save(
        folder, tokenizer, LLAMA_TEMPLATE, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>"
    )


def opt(folder):
    return _save(folder, _byte_level(["</s>"]), OPT_TEMPLATE, bos_token="</s>", eos_token="</s>")


def llava(folder):
    """In SentencePiece's manner: a space is a letter, and unknown characters fall back to bytes."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator(
        _CORPUS, trainers.BpeTrainer(special_tokens=first, show_progress=False)
    )
    tokenizer = Tokenizer.from_str(
        json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []})
    )
    tokenizer.add_special_tokens([*first[:3], "<video>", "<image>"])
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return _save(folder, tokenizer, LLAVA_TEMPLATE, bos_token="<s>", eos_token="</s>")


def _byte_level(controls):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        _CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens(controls)
    return tokenizer


def _save(folder, tokenizer, template, **roles):
    if bos := roles.get("bos_token"):
        special = [(bos, tokenizer.token_to_id(bos))]
        tokenizer.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=special
        )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, **roles}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return tokenizer
