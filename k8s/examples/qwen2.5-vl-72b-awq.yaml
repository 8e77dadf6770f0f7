# Over helm/tectum/values-gpu.yaml: each decode pod spans four GPUs.
# Read docs/testing.md before you rely on it.
model:
  name: Qwen/Qwen2.5-VL-72B-Instruct-AWQ
  volume:
    persistentVolumeClaim: {claimName: models} # ReadWriteMany, so that it is downloaded once.
gateway:
  extraArgs:
    - '--limit-mm-per-prompt={"image": 8, "video": 1}'
    - &pixels '--mm-processor-kwargs={"max_pixels": 1003520}'
encoder:
  extraArgs: [--device=cuda, *pixels]
decode:
  extraArgs:
    - --device=cuda
    - --tensor-parallel-size=4
    - --quantization=awq
    - --max-model-len=32768
    - --max-num-batched-tokens=8192
  resources:
    requests: {cpu: 8, memory: 48Gi}
    limits: {memory: 96Gi, nvidia.com/gpu: 4}
