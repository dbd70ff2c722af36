# Alerts for Symserve. Name this file under `rule_files` in prometheus.yml.
groups:
  - name: symserve
    rules:
      - alert: SymserveErrors
        expr: |
          sum by (namespace, job, model) (rate(symserve_requests_total{code=~"5.."}[5m]))
            / sum by (namespace, job, model) (rate(symserve_requests_total[5m])) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests"
          description: The server's log has the cause.

      - alert: SymserveSlow
        expr: |
          histogram_quantile(0.99, sum by (namespace, job, model, le) (
            rate(symserve_request_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "1% of requests to {{ $labels.model }} take over {{ $value | humanizeDuration }}"
          description: Compare the time in the queue with the model's own time.

      - alert: SymserveSaturated
        expr: |
          sum by (namespace, job, model) (rate(symserve_requests_total{code="429"}[5m]))
            / sum by (namespace, job, model) (rate(symserve_requests_total[5m])) > 0.01
          or
          avg by (namespace, job, model) (rate(symserve_batch_duration_seconds_sum[5m])) > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} is turning requests away, or is hardly ever idle"
          description: Add replicas or threads.

      - alert: SymserveLoadFailed
        expr: max by (namespace, job, model) (symserve_model_load_failed) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The latest files of {{ $labels.model }} did not load"
          description: An earlier version may still be serving. The status page has the reason.

      - alert: SymserveNonFinite
        expr: |
          time() - max by (namespace, job, model, tensor) (
            symserve_first_nonfinite_timestamp_seconds) < 900
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.model }} has NaN or infinity, first in {{ $labels.tensor }}"
          description: If that is an input, a client sent it. Otherwise that layer made it.

      # One alert for a model, however many of its layers have moved. An idle model keeps its
      # last score, which says nothing of the present.
      - alert: SymserveDrift
        expr: |
          max by (namespace, job, model) (
            symserve_tensor_drift
              and ignoring (tensor) symserve_monitor_sample_age_seconds < 3600) > 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Traffic to {{ $labels.model }} is {{ $value | humanize }} standard deviations from its baseline"
          description: symserve_tensor_drift shows the inputs and layers that have moved.
