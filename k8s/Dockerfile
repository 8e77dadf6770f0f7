# make image IMAGE=REGISTRY/tectum:0.1.0, or with TARGET=cuda.

FROM python:3.11-slim-bookworm AS cpu-build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
# The default build of torch brings gigabytes of CUDA. Point this at an index of CPU builds to
# leave them out.
ARG TORCH_INDEX_URL
RUN python -m venv /opt/tectum
ENV PATH=/opt/tectum/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt
COPY constraints.txt /source/
RUN pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch
COPY . /source
RUN pip install /source

FROM python:3.11-slim-bookworm AS cpu
COPY --from=cpu-build /opt/tectum /opt/tectum
RUN useradd --uid 10001 --create-home tectum
USER 10001
ENV PATH=/opt/tectum/bin:$PATH
EXPOSE 8000 50051
ENTRYPOINT ["tectum"]
CMD ["serve", "--host=0.0.0.0"]

FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS cuda-build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv
RUN python3 -m venv /opt/tectum
ENV PATH=/opt/tectum/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt
COPY constraints.txt /source/
RUN pip install torch ninja packaging psutil setuptools
# Each of its compiler jobs takes several gigabytes.
RUN MAX_JOBS=4 pip install --no-build-isolation flash-attn
RUN pip install 'fla-core>=0.6.2'
COPY . /source
RUN pip install /source

FROM nvidia/cuda:13.0.1-base-ubuntu24.04 AS cuda
# Triton compiles a launcher for each kernel as it runs, against Python's headers.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cuda-build /opt/tectum /opt/tectum
RUN useradd --uid 10001 --create-home tectum
USER 10001
ENV PATH=/opt/tectum/bin:$PATH
EXPOSE 8000 50051
ENTRYPOINT ["tectum"]
CMD ["serve", "--host=0.0.0.0"]
