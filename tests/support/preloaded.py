"""What the fork server imports, once, for the services that are forked from it."""

import gc

from tectum.models.loading.torchless import torch_hidden

# As in a service, transformers comes first and never learns that torch is installed.
with torch_hidden():
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401

import tectum.decode.main
import tectum.decode.runner.leader
import tectum.decode.runner.load
import tectum.encoder.main
import tectum.gateway.main  # noqa: F401
import tests.support.forked  # noqa: F401

gc.freeze()  # Or each service's first collection would copy every page that holds an object.
