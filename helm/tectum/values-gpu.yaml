# Qwen2.5-VL-7B, with a GPU for each encoder and each decode pod.
# Read docs/testing.md before you rely on it.
image:
  tag: 0.1.0-cuda
model:
  name: Qwen/Qwen2.5-VL-7B-Instruct
encoder:
  extraArgs: [--device=cuda]
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {memory: 16Gi, nvidia.com/gpu: 1}
  <<: &on-a-gpu
    # A surge would need a spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    replicas: 2
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
decode:
  extraArgs: [--device=cuda, --max-model-len=32768, --max-num-batched-tokens=8192]
  resources:
    requests: {cpu: 4, memory: 16Gi}
    limits: {memory: 32Gi, nvidia.com/gpu: 1}
  <<: *on-a-gpu
