from tectum.models.layers.decoder import Decoder, LlamaDecoder
from tectum.models.loading.loader import Loader
from tectum.models.spec import ModelSpec


def load_decoder(loader: Loader, spec: ModelSpec) -> Decoder:
    name = loader.find("model.language_model", "model")
    return LlamaDecoder(loader, name, spec.decoder)
