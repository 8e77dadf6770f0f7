from tectum.models.layers.attention import SelfAttention
from tectum.models.layers.decoder import Decoder, LlamaDecoder
from tectum.models.layers.mlp import Mlp
from tectum.models.layers.sandwich import SandwichLayer, SandwichNames
from tectum.models.loading.loader import Loader
from tectum.models.spec import DecoderSpec, ModelSpec
from tectum_kernels import Activation

_NORMS = SandwichNames(
    after_attention="post_self_attn_layernorm",
    before_mlp="post_attention_layernorm",
    after_mlp="post_mlp_layernorm",
)


def load_decoder(loader: Loader, spec: ModelSpec) -> Decoder:
    return LlamaDecoder(loader, "model.language_model", spec.decoder, _load_layer)


def _load_layer(loader: Loader, name: str, spec: DecoderSpec, index: int) -> SandwichLayer:
    attention = SelfAttention(loader, f"{name}.self_attn", spec)
    names = ("gate_up_proj", "down_proj")
    sizes = (spec.hidden_size, spec.intermediate_size, spec.hidden_size)
    mlp = Mlp(loader, f"{name}.mlp", names, sizes, Activation.GATED_SILU, bias=False)
    return SandwichLayer(loader, name, spec, attention, mlp, _NORMS)
