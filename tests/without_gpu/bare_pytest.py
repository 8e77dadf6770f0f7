"""pytest, in a Python that lacks what a machine with only torch and transformers would lack."""

import sys

import pytest

_MISSING = """PIL accelerate av blake3 cachetools fastapi google.protobuf grpc llguidance matplotlib
    num2words opentelemetry peft prometheus_client psutil pydantic tectum_kernels._native
    annotated_types pydantic_settings torchvision"""

if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(_MISSING.split()))
    sys.exit(pytest.main())
