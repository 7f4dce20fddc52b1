# Prometheus alert rules for usher. For the Prometheus operator, put `groups` under the `spec` of a PrometheusRule.
#
# A pool is a namespace and a job. The first three rules need Envoy's /stats/prometheus to be scraped too. The
# others follow the sidecar's own findings.
groups:
  - name: usher
    rules:
      - alert: UsherFailingOpen
        expr: sum by (namespace, job) (rate(usher_fail_open_total[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Requests are served without a pick, so cache hits and latency suffer.
          description: Envoy in {{ $labels.job }} gets no answer from the sidecar. See the sidecar's log and CPU limit.

      - alert: UsherFailingClosed
        expr: sum by (namespace, job) (rate(usher_fail_closed_total[1m])) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Clients get 503 because the sidecar is down.
          description: Envoy in {{ $labels.job }} runs with --fail-closed. See the sidecar's log.

      - alert: UsherBodiesNotInspected
        expr: >-
          sum by (namespace, job) (rate(usher_uninspected_total[5m]))
          / sum by (namespace, job) (rate(usher_requests_total[5m])) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are routed without a look at their prompt."
          description: Their bodies are too large, or too many. usher_unpicked_requests_total says which.

      - alert: UsherError
        # A pool that is scaled to zero on purpose is fine until somebody asks for it.
        expr: >-
          max by (namespace, job, code, model) (usher_finding{severity="error",code!~"draining|no_ready_pod"})
          or max by (namespace, job, code, model) (usher_finding{severity="error",code="no_ready_pod"})
          and on (namespace, job) (sum by (namespace, job) (rate(usher_requests_total[2m])) > 0
          or sum by (namespace, job) (usher_queue_requests) > 0)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} loses requests: {{ $labels.code }} {{ $labels.model }}"
          description: usher doctor gives the cause, each pod's reason, and the fix.

      - alert: UsherWarning
        expr: >-
          max by (namespace, job, code, model) (usher_finding{severity="warning",code!~"no_ready_pod|tenant_limited"})
          unless on (namespace, job) max by (namespace, job) (usher_pool_ready_pods) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} serves less well than it could: {{ $labels.code }} {{ $labels.model }}"
          description: usher doctor gives the cause, each pod's reason, and the fix.
