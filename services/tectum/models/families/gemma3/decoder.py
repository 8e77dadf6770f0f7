from tectum.models.layers.attention import SelfAttention
from tectum.models.layers.decoder import Decoder, LlamaDecoder
from tectum.models.layers.mlp import gated_mlp
from tectum.models.layers.sandwich import SandwichLayer
from tectum.models.loading.loader import Loader
from tectum.models.spec import DecoderSpec, ModelSpec
from tectum_kernels import Activation


def load_decoder(loader: Loader, spec: ModelSpec) -> Decoder:
    name = loader.find("language_model.model", "model.language_model", "model")
    return LlamaDecoder(loader, name, spec.decoder, _load_layer)


def _load_layer(loader: Loader, name: str, spec: DecoderSpec, index: int) -> SandwichLayer:
    attention = SelfAttention(loader, f"{name}.self_attn", spec)
    mlp = gated_mlp(loader, f"{name}.mlp", spec, Activation.GATED_GELU_TANH)
    return SandwichLayer(loader, name, spec, attention, mlp)
