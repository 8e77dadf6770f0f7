from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import ModelSpec, llama_spec, read_config


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    config = read_config(checkpoint)
    return ModelSpec(llama_spec(config, tied_embeddings=config["tie_word_embeddings"]))
