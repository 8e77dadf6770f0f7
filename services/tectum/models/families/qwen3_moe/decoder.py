from tectum.models.layers.decoder import Decoder, LlamaDecoder
from tectum.models.loading.loader import Loader
from tectum.models.spec import ModelSpec


def load_decoder(loader: Loader, spec: ModelSpec) -> Decoder:
    return LlamaDecoder(loader, "model", spec.decoder)
