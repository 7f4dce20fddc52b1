# Prometheus alert rules for usher. For the Prometheus operator, put `groups` under the `spec` of a PrometheusRule.
#
# A pool is a namespace and a job. The first three rules need Envoy's /stats/prometheus to be scraped too.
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

      - alert: UsherNoReadyPods
        # A pool that is scaled to zero on purpose is fine until somebody asks for it.
        expr: >-
          max by (namespace, job) (usher_pool_ready_pods) == 0
          and (sum by (namespace, job) (rate(usher_requests_total[2m])) > 0
          or sum by (namespace, job) (usher_queue_requests) > 0)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Requests arrive, and no model server is ready.
          description: usher status gives each pod's reason.

      - alert: UsherModelHasNoPods
        # A pool with no pod at all is left to UsherNoReadyPods.
        expr: >-
          max by (namespace, job, model) (usher_model_ready_pods) == 0
          and (sum by (namespace, job, model) (rate(usher_requests_total[2m])) > 0
          or sum by (namespace, job, model) (usher_model_queue_requests) > 0)
          unless on (namespace, job) max by (namespace, job) (usher_pool_ready_pods) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Requests arrive for {{ $labels.model }}, and none of its pods is ready.
          description: usher status gives each pod's reason.

      - alert: UsherModelSaturated
        expr: >-
          max by (namespace, job, model) (usher_model_saturation_ratio) > 0.9
          and sum by (namespace, job, model) (usher_model_queue_requests) > 0
          unless on (namespace, job) max by (namespace, job) (usher_pool_saturation_ratio) > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The pods of {{ $labels.model }} are full, and its requests wait in the gateway.
          description: Add pods for that model.

      - alert: UsherSharingDown
        expr: min by (namespace, job) (usher_sharing_up) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A gateway cannot use the state store, so fewer requests find their cache.
          description: Its log has the cause, under "sharing state failed".

      - alert: UsherConfigNotReloaded
        expr: min by (namespace, job) (usher_config_last_reload_successful) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The config file has a mistake. The last good one is in use, and a new pod will not start.
          description: The log names the mistake, under "config not reloaded".

      - alert: UsherHighErrorRate
        expr: >-
          sum by (namespace, job) (rate(usher_requests_total{outcome=~"failed|unreachable|refused"}[5m]))
          / sum by (namespace, job) (rate(usher_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail or are refused."
          description: /debug/picks?only=failed lists them.

      - alert: UsherSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (namespace, job, model, le) (rate(usher_time_to_first_token_seconds_bucket[5m])))
          > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One stream in 20 of {{ $labels.model }} waits {{ $value | humanizeDuration }} or more for its first token.
          description: /debug/picks?only=slow lists them.

      - alert: UsherPoolSaturated
        expr: max by (namespace, job) (usher_pool_saturation_ratio) > 0.9 and sum by (namespace, job) (usher_queue_requests) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The model servers are full, and requests wait in the gateway.
          description: Add model servers to the pool of {{ $labels.job }}.

      - alert: UsherEndpointsEjected
        expr: max by (namespace, job) (usher_pool_endpoints{state="ejected"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} endpoints pass their readiness probe and fail their requests."
          description: usher status names them.

      - alert: UsherEndpointsFailing
        expr: max by (namespace, job) (usher_pool_endpoints{state="failing"}) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} endpoints fail their requests, and get more because too few others are sound."
          description: usher status names them.

      - alert: UsherScrapesFailing
        expr: sum by (namespace, job) (rate(usher_scrape_failures_total[2m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The metrics of some model servers cannot be read, so others' traffic on them goes unseen.
          description: usher status gives each pod's error.

      - alert: UsherDiscoveryProblem
        # An empty pool is left to UsherNoReadyPods.
        expr: >-
          max by (namespace, job) (usher_discovery_problem) == 1
          unless max by (namespace, job) (usher_pool_ready_pods) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The list of model servers is incomplete or stale.
          description: The sidecar's /readyz says why.
