# In each test, all is well for 15 minutes, and then it is not.
rule_files: [../../helm/tectum/files/alerts.yaml]
tests:
  - interval: 30s
    input_series:
      - {series: 'tectum_stalled_requests{job="t", reason="client"}', values: '3x70'}
      - {series: 'tectum_stalled_requests{job="t", reason="kv_blocks"}', values: '0x30 2x40'}
    alert_rule_test:
      - {eval_time: 14m, alertname: TectumRequestsStalled}
      - eval_time: 35m
        alertname: TectumRequestsStalled
        exp_alerts:
          - exp_labels: {severity: warning, job: t, reason: kv_blocks}
            exp_annotations:
              summary: Requests are stalled on kv_blocks.
              runbook_url: docs/runbook.md#tectumrequestsstalled
  - interval: 30s
    input_series:
      - {series: 'tectum_decode_requests{job="t", instance="pod"}', values: '1x30 2x40'}
      - {series: 'tectum_waiting_requests{job="t", instance="pod", reason="client"}', values: '1x70'}
      - {series: 'tectum_step_tokens_sum{job="t", instance="pod"}', values: '500x70'}
    alert_rule_test:
      - {eval_time: 14m, alertname: TectumNoProgress}
      - eval_time: 35m
        alertname: TectumNoProgress
        exp_alerts:
          - exp_labels: {severity: critical, job: t, instance: pod}
            exp_annotations:
              summary: pod has requests and computes no tokens.
              runbook_url: docs/runbook.md#tectumnoprogress
  - interval: 30s
    input_series:
      - {series: 'tectum_preemptions_total{job="t", mode="swap"}', values: '0+1x30 40+10x40'}
      - {series: 'tectum_requests_ended_total{job="t", code="OK"}', values: '0+10x71'}
    alert_rule_test:
      - {eval_time: 14m, alertname: TectumPreemptionStorm}
      - eval_time: 35m
        alertname: TectumPreemptionStorm
        exp_alerts:
          - exp_labels: {severity: warning, job: t}
            exp_annotations:
              summary: There is more than one preemption for every two requests.
              runbook_url: docs/runbook.md#tectumpreemptionstorm
  - interval: 30s
    input_series:
      - {series: 'tectum_encoder_evictions_total{job="t", instance="pod"}', values: '0+10x30 400+100x40'}
      - {series: 'tectum_encoder_cached_units{job="t", instance="pod"}', values: '100x71'}
    alert_rule_test:
      - {eval_time: 14m, alertname: TectumEncoderCacheThrash}
      - eval_time: 35m
        alertname: TectumEncoderCacheThrash
        exp_alerts:
          - exp_labels: {severity: warning, job: t, instance: pod}
            exp_annotations:
              summary: pod keeps an embedding for under a minute.
              runbook_url: docs/runbook.md#tectumencodercachethrash
  - interval: 30s
    input_series:
      - {series: 'tectum_requests_ended_total{job="t", code="OK"}', values: '0+10x71'}
      - {series: 'tectum_requests_ended_total{job="t", code="INVALID_ARGUMENT"}', values: '0+10x71'}
      - {series: 'tectum_requests_ended_total{job="t", code="UNAVAILABLE"}', values: '0x30 2+2x40'}
    alert_rule_test:
      - {eval_time: 14m, alertname: TectumErrorRatioHigh}
      - eval_time: 35m
        alertname: TectumErrorRatioHigh
        exp_alerts:
          - exp_labels: {severity: critical, job: t}
            exp_annotations:
              summary: Over 5% of requests fail through no fault of their own.
              runbook_url: docs/runbook.md#tectumerrorratiohigh
  - interval: 30s
    input_series:
      - {series: 'tectum_time_to_first_token_seconds_bucket{job="t", le="40.0"}', values: '0+10x30 305+5x40'}
      - {series: 'tectum_time_to_first_token_seconds_bucket{job="t", le="80.0"}', values: '0+10x71'}
      - {series: 'tectum_time_to_first_token_seconds_bucket{job="t", le="+Inf"}', values: '0+10x71'}
    alert_rule_test:
      - {eval_time: 14m, alertname: TectumSlowFirstTokens}
      - eval_time: 35m
        alertname: TectumSlowFirstTokens
        exp_alerts:
          - exp_labels: {severity: warning, job: t}
            exp_annotations:
              summary: One request in twenty waits over 40 s for its first token.
              runbook_url: docs/runbook.md#tectumslowfirsttokens
  - interval: 30s
    input_series:
      - {series: 'tectum_pods_ready{job="t", tier="decode"}', values: '1x70'}
      - {series: 'tectum_pods_ready{job="t", tier="encoder"}', values: '1x30 0x40'}
    alert_rule_test:
      - {eval_time: 14m, alertname: TectumNoReadyPods}
      - eval_time: 35m
        alertname: TectumNoReadyPods
        exp_alerts:
          - exp_labels: {severity: critical, job: t, tier: encoder}
            exp_annotations:
              summary: No encoder pod is ready.
              runbook_url: docs/runbook.md#tectumnoreadypods
