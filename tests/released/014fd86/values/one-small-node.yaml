# All three services in one pod, on a node with two cores and 6 GiB.
mode: colocated
colocated:
  extraArgs: [--kv-cache-memory-bytes=1GiB, --swap-space=0]
  resources:
    requests: {cpu: 1500m, memory: 4Gi}
    limits: {memory: 5Gi}
  # The node has no room for a second pod, so an upgrade is a short outage.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
