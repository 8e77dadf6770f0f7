"""Small tokenizers and chat templates with each family's control tokens and habits."""

import json

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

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
_GEMMA_TURNS = (
    "{% for m in messages %}START{{ 'model' if m.role == 'assistant' else m.role }}\n"
    + _PARTS
    + "END\n{% endfor %}{% if add_generation_prompt %}STARTmodel\n{% endif %}"
)
GEMMA3_TEMPLATE = "{{ bos_token }}" + _GEMMA_TURNS.replace("START", "<start_of_turn>").replace(
    "END", "<end_of_turn>"
).replace("MEDIA", "<start_of_image>")
# Like the 26B's own, it asks for thinking in a system turn, or else closes an empty thought.
GEMMA4_TEMPLATE = (
    "{{ bos_token }}{% if enable_thinking %}<|turn>system\n<|think|>\n<turn|>\n{% endif %}"
    "{% for tool in tools or [] %}<|tool>declaration:{{ tool.function | tojson }}<tool|>"
    "{% endfor %}"
    + _GEMMA_TURNS.replace("START", "<|turn>")
    .replace("END", "<turn|>")
    .replace("MEDIA", "<|{{ p.type }}|>")
    + "{% if add_generation_prompt and not enable_thinking %}"
    "<|channel>thought\n<channel|>{% endif %}"
)
GLM_TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n"
    + _PARTS.replace("MEDIA", "<|begin_of_image|><|image|><|end_of_image|>")
    + "{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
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


def glm(folder):
    """No token ends a turn. The model stops by beginning the user's."""
    names = ["endoftext", "system", "user", "assistant", "image", "video"]
    names += [f"{edge}_of_{kind}" for edge in ("begin", "end") for kind in ("image", "video")]
    tokenizer = _byte_level(["[gMASK]", "<sop>", *(f"<|{name}|>" for name in names)])
    return _save(folder, tokenizer, GLM_TEMPLATE, eos_token="<|endoftext|>")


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


def gemma3(folder):
    """With the published template, if it is at hand."""
    published = SHARED_CHECKPOINTS / "gemma-3-4b-it/chat_template.json"
    template = GEMMA3_TEMPLATE
    if published.is_file():
        template = json.loads(published.read_text())["chat_template"]
    roles = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    return _gemma(folder, template, roles, ["<start_of_turn>", "<end_of_turn>"])


def gemma4(folder, published_with="gemma-4-26B-A4B-it"):
    """With that model's template, if it is at hand."""
    published = SHARED_CHECKPOINTS / published_with / "chat_template.jinja"
    template = published.read_text() if published.is_file() else GEMMA4_TEMPLATE
    roles = {"image": "<|image|>", "audio": "<|audio|>", "think": "<|think|>", "escape": '<|"|>'}
    for start, end, name in [
        ("boi", "eoi", "image"),
        ("boa", "eoa", "audio"),
        ("sot", "eot", "turn"),
        ("soc", "eoc", "channel"),
        ("std", "etd", "tool"),
        ("stc", "etc", "tool_call"),
        ("str", "etr", "tool_response"),
    ]:
        roles |= {start: f"<|{name}>", end: f"<{name}|>"}
    return _gemma(folder, template, roles, ["<|video|>"])


def _gemma(folder, template, roles, more_controls):
    """SentencePiece with no space before the first word. A run of newlines is one token."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>", fuse_unk=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")  # Only to train.
    first = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    pieces = [*first, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator(
        _CORPUS, trainers.BpeTrainer(special_tokens=pieces, show_progress=False)
    )
    trained = json.loads(tokenizer.to_str()) | {"added_tokens": [], "pre_tokenizer": None}
    tokenizer = Tokenizer.from_str(json.dumps(trained))
    tokenizer.add_tokens([AddedToken("\n" * count, normalized=False) for count in range(1, 6)])
    tokenizer.add_special_tokens([*first, *roles.values(), *more_controls])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    roles = roles | {token.strip("<>"): token for token in first}
    named = {f"{role}_token": token for role, token in roles.items()}
    return _save(folder, tokenizer, template, tokenizer_class="GemmaTokenizer", **named)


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
