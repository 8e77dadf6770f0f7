from tectum.models.layers.decoder import Decoder, LlamaDecoder
from tectum.models.loading.loader import Loader
from tectum.models.spec import ModelSpec


def load_decoder(loader: Loader, spec: ModelSpec) -> Decoder:
    name = loader.find("language_model.model", "model.language_model")
    return LlamaDecoder(loader, name, spec.decoder)
