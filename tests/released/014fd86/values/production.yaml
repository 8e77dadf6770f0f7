# Keys, mutual TLS, monitoring and autoscaling. It needs the Prometheus operator and KEDA.
secrets:
  apiKeys: tectum-api-keys
  internalTls: tectum-internal-tls
encoder:
  autoscaling: {kind: keda, minReplicas: 2}
decode:
  autoscaling: {kind: keda, minReplicas: 2}
keda:
  prometheusUrl: http://prometheus-operated.monitoring:9090
otlpTracesEndpoint: http://otel-collector.monitoring:4317
monitoring: {podMonitor: true, prometheusRule: true, dashboards: true}
networkPolicy:
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
routes:
  parentRefs: [{name: public, namespace: gateways}]
  httpHostnames: [vlm.example.com]
  grpcHostnames: [vlm-grpc.example.com]
