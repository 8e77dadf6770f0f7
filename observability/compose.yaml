# Prometheus, Grafana and Jaeger for a `tectum serve` on this machine: see `make dashboards`.
# Prometheus and Grafana share the host's network, because the server listens on loopback.
name: tectum-observability
services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ../helm/tectum/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
  grafana:
    image: grafana/grafana:11.6.0
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/overview.json
    volumes:
      - ./grafana-sources.yaml:/etc/grafana/provisioning/datasources/tectum.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/tectum.yaml:ro
      - ../helm/tectum/dashboards:/dashboards:ro
  jaeger:
    image: jaegertracing/all-in-one:1.72.0
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:16686:16686
