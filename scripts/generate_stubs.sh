#!/bin/sh
# Usage: generate_stubs.sh FOLDER. Writes the Python stubs of protos/ to FOLDER/tectum/v1.
set -eu
PATH="$PWD/.venv/bin:$PATH" python -m grpc_tools.protoc -I protos \
  --python_out="$1" --grpc_python_out="$1" --mypy_out="quiet:$1" --mypy_grpc_out="quiet:$1" \
  protos/tectum/v1/*.proto
rm "$1"/tectum/v1/common_pb2_grpc.*
echo '"""Generated from protos/ by `make protos`."""' > "$1/tectum/v1/__init__.py"
