import enum
from collections.abc import Callable

KEY_GROUP: int
MAX_SCALE_GROUP: int

class Element(enum.Enum):
    FLOAT32 = 0
    BFLOAT16 = 1
    INT32 = 2
    FP8 = 3

class WeightFormat(enum.Enum):
    PLAIN = 0
    INT8 = 1
    INT4 = 2
    FP8 = 3

class Activation(enum.Enum):
    NONE = 0
    RELU = 1
    GELU = 2
    GELU_TANH = 3
    QUICK_GELU = 4
    GATED_SILU = 5
    GATED_GELU_TANH = 6

_View = tuple[int, int, int, int, Element]
_Pages = tuple[_View, _View, int, int]
_States = tuple[_View, int, int, _View, _View, _View]
_Weights = tuple[_View, WeightFormat, int, _View | None, Activation]

class Build:
    @property
    def name(self) -> str: ...
    @property
    def panel_width(self) -> int: ...
    @property
    def has_table_lookup(self) -> bool: ...
    @property
    def int8_offset(self) -> int: ...
    def linear(
        self, x: _View, weights: _Weights, addend: _View | None, out: _View, accumulate: bool, /
    ) -> None: ...
    def grouped_linear(
        self,
        x: _View,
        weights: _Weights,
        experts: int,
        expert_ids: _View,
        addend: _View | None,
        out: _View,
        /,
    ) -> None: ...
    def route(
        self, logits: _View, expert_ids: _View, weights: _View, renormalize: bool, /
    ) -> None: ...
    def sum_experts(self, pairs: _View, weights: _View, residual: _View, /) -> None: ...
    def scale_routing(self, expert_ids: _View, weights: _View, expert_scales: _View, /) -> None: ...
    def clear(self, out: _View, /) -> None: ...
    def copy(self, x: _View, features: _View | None, out: _View, /) -> None: ...
    def multiply(self, x: _View, factors: _View, /) -> None: ...
    def add_norm(
        self, residual: _View, x: _View, weight: _View, epsilon: float, scale: float, /
    ) -> None: ...
    def norm(
        self, x: _View, weight: _View, bias: _View | None, out: _View, epsilon: float, /
    ) -> None: ...
    def norm_heads(
        self, x: _View, gate: _View | None, weight: _View, epsilon: float, /
    ) -> None: ...
    def rotary(self, x: _View, cos: _View, sin: _View, head_size: int, /) -> None: ...
    def sigmoid_gate(self, x: _View, gate: _View | None, row_gate: _View | None, /) -> None: ...
    def write_cache(
        self, keys: _View, values: _View, slot_mapping: _View, pages: _Pages, /
    ) -> None: ...
    def attention(
        self,
        queries: _View,
        out: _View,
        pages: _Pages,
        query_start_loc: _View,
        block_table: _View,
        key_ranges: _View,
        scale: float,
        /,
    ) -> None: ...
    int8_attention = attention
    def causal_conv(self, x: _View, out: _View, weight: _View, states: _States, /) -> None: ...
    def delta_rule(
        self,
        queries: _View,
        keys: _View,
        values: _View,
        a: _View,
        b: _View,
        out: _View,
        decay_rate: _View,
        dt_bias: _View,
        key_head_size: int,
        states: _States,
        /,
    ) -> None: ...

class Program:
    def record(self, step: Callable[[], object], /) -> None: ...
    def replay(self) -> None: ...

def supported_builds() -> list[Build]: ...
def set_thread_count(count: int, /) -> None: ...
