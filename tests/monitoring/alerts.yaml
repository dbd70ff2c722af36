# For `promtool test rules`. Each model but "sound" and "idle" has one kind of trouble.
rule_files: [../../configs/prometheus-rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'symserve_requests_total{model="sound", code="200"}', values: 0+1000x30}
      - {series: 'symserve_requests_total{model="sound", code="400"}', values: 0+500x30}
      - {series: 'symserve_requests_total{model="sound", code="500"}', values: 0+1x30}
      - {series: 'symserve_requests_total{model="failing", code="200"}', values: 0+90x30}
      - {series: 'symserve_requests_total{model="failing", code="500"}', values: 0+10x30}
      - {series: 'symserve_requests_total{model="full", code="429"}', values: 0+10x30}
      - {series: 'symserve_batch_duration_seconds_sum{model="sound"}', values: 0+30x30}
      - {series: 'symserve_batch_duration_seconds_sum{model="busy"}', values: 0+59x30}
      - {series: 'symserve_request_duration_seconds_bucket{model="slow", le="1.0"}', values: 0+9x30}
      - {series: 'symserve_request_duration_seconds_bucket{model="slow", le="5.0"}', values: 0+10x30}
      - {series: 'symserve_request_duration_seconds_bucket{model="slow", le="+Inf"}', values: 0+10x30}
      - {series: 'symserve_first_nonfinite_timestamp_seconds{model="nan", tensor="t"}', values: 60x30}
      - {series: 'symserve_tensor_drift{model="moved", tensor="t"}', values: 3x30}
      - {series: 'symserve_monitor_sample_age_seconds{model="moved"}', values: 1x30}
      - {series: 'symserve_tensor_drift{model="idle", tensor="t"}', values: 3x30}
      - {series: 'symserve_monitor_sample_age_seconds{model="idle"}', values: 9000x30}
    promql_expr_test:
      - expr: count by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="SymserveNonFinite", model="nan"}', value: 1}
      - expr: count by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SymserveErrors", model="failing"}', value: 1}
          - {labels: '{alertname="SymserveSlow", model="slow"}', value: 1}
          - {labels: '{alertname="SymserveSaturated", model="full"}', value: 1}
          - {labels: '{alertname="SymserveSaturated", model="busy"}', value: 1}
          - {labels: '{alertname="SymserveDrift", model="moved"}', value: 1}
