import enum
from collections.abc import Callable

KEY_GROUP: int

class Element(enum.Enum):
    FLOAT32 = 0
    BFLOAT16 = 1
    INT32 = 2

class Activation(enum.Enum):
    NONE = 0
    RELU = 1
    GELU = 2
    GELU_TANH = 3
    QUICK_GELU = 4
    GATED_SILU = 5

_View = tuple[int, int, int, int, Element]
_Pages = tuple[_View, _View, int, int]

class Build:
    @property
    def name(self) -> str: ...
    @property
    def panel_width(self) -> int: ...
    @property
    def int8_offset(self) -> int: ...
    def linear(
        self,
        x: _View,
        panels: _View,
        bits: int,
        group_size: int,
        bias: _View | None,
        addend: _View | None,
        out: _View,
        activation: Activation,
        accumulate: bool,
        /,
    ) -> None: ...
    def norm(
        self, x: _View, weight: _View, bias: _View | None, out: _View, epsilon: float, /
    ) -> None: ...
    def norm_heads(self, x: _View, weight: _View, epsilon: float, /) -> None: ...
    def rotary(self, x: _View, cos: _View, sin: _View, /) -> None: ...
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

class Program:
    def record(self, step: Callable[[], object], /) -> None: ...
    def replay(self) -> None: ...

def supported_builds() -> list[Build]: ...
def set_thread_count(count: int, /) -> None: ...
