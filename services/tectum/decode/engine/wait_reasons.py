"""Why a request did not advance in a step, and what an operator can do about it."""

import enum


class WaitReason(enum.StrEnum):
    TOKEN_BUDGET = "token_budget"
    SEQ_SLOTS = "seq_slots"
    LORA_SLOTS = "lora_slots"
    KV_BLOCKS = "kv_blocks"
    EMBEDDING_WINDOW = "embedding_window"
    ENCODER = "encoder"
    SHARED_PREFIX = "shared_prefix"
    GRAMMAR = "grammar"
    CLIENT = "client"


REMEDIES = {
    WaitReason.TOKEN_BUDGET: (
        "raise --max-num-batched-tokens or --prefill-step-seconds, or add a decode pod"
    ),
    WaitReason.SEQ_SLOTS: "raise --max-num-seqs, or add a decode pod",
    WaitReason.LORA_SLOTS: "raise --max-loras",
    WaitReason.KV_BLOCKS: "raise --kv-cache-memory-bytes, or add a decode pod",
    WaitReason.EMBEDDING_WINDOW: "raise --embedding-window-bytes, or speed up the encoders",
    WaitReason.ENCODER: "check that the encoder pods answer, or add one",
    WaitReason.SHARED_PREFIX: "see what the earlier request is waiting for",
    WaitReason.GRAMMAR: "simplify the schema or pattern",
    WaitReason.CLIENT: "the client must read its stream",
}
