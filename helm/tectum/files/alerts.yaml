groups:
  - name: tectum
    rules:
      - alert: TectumRequestsStalled
        # A client that stops reading is not the server's trouble.
        expr: sum by (job, reason) (tectum_stalled_requests{reason!="client"} or tectum_gateway_stalled_requests) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Requests are stalled on {{ $labels.reason }}.
          runbook_url: docs/runbook.md#tectumrequestsstalled
      - alert: TectumNoProgress
        expr: |
          tectum_decode_requests > ignoring (reason) tectum_waiting_requests{reason="client"}
          and rate(tectum_step_tokens_sum[2m]) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has requests and computes no tokens."
          runbook_url: docs/runbook.md#tectumnoprogress
      - alert: TectumPreemptionStorm
        expr: |
          sum by (job) (rate(tectum_preemptions_total[5m]))
          > 0.5 * sum by (job) (rate(tectum_requests_ended_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: There is more than one preemption for every two requests.
          runbook_url: docs/runbook.md#tectumpreemptionstorm
      - alert: TectumEncoderCacheThrash
        # Evictions alone are normal: a full cache evicts for every new picture.
        expr: rate(tectum_encoder_evictions_total[5m]) * 60 > tectum_encoder_cached_units
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps an embedding for under a minute."
          runbook_url: docs/runbook.md#tectumencodercachethrash
      - alert: TectumErrorRatioHigh
        expr: |
          sum by (job) (rate(tectum_requests_ended_total{code=~"INTERNAL|UNAVAILABLE"}[5m]))
          > 0.05 * sum by (job) (rate(tectum_requests_ended_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests fail through no fault of their own.
          runbook_url: docs/runbook.md#tectumerrorratiohigh
      - alert: TectumSlowFirstTokens
        expr: |
          histogram_quantile(0.95,
            sum by (job, le) (rate(tectum_time_to_first_token_seconds_bucket[5m]))) > 40
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 40 s for its first token.
          runbook_url: docs/runbook.md#tectumslowfirsttokens
      - alert: TectumNoReadyPods
        expr: max by (job, tier) (tectum_pods_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No {{ $labels.tier }} pod is ready.
          runbook_url: docs/runbook.md#tectumnoreadypods
