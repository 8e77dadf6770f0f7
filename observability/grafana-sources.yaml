apiVersion: 1
datasources:
  - {name: Prometheus, type: prometheus, url: "http://127.0.0.1:9090", isDefault: true, jsonData: {timeInterval: 5s}}
  - {name: Jaeger, type: jaeger, url: "http://127.0.0.1:16686"}
