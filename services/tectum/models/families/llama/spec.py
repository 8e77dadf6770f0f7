from tectum.models.backbones import backbone_spec
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import ModelSpec, read_config


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    config = read_config(checkpoint)
    return ModelSpec(backbone_spec(config, tied_embeddings=config["tie_word_embeddings"]))
