# For `promtool test rules`. Each job is a pool with one thing wrong, but for the first two.
rule_files: [../../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'usher_requests_total{job="healthy",outcome="served"}', values: 0+100x30 }
      - { series: 'usher_requests_total{job="healthy",outcome="rejected"}', values: 0+50x30 }
      - { series: 'usher_requests_total{job="healthy",outcome="failed"}', values: 0+1x30 }
      - { series: 'usher_fail_open_total{job="healthy"}', values: 7+0x30 }
      - { series: 'usher_pool_ready_pods{job="healthy"}', values: 4+0x30 }
      - { series: 'usher_pool_ready_pods{job="asleep"}', values: 0+0x30 }
      - { series: 'usher_finding{job="asleep",severity="error",code="no_ready_pod"}', values: 1+0x30 }
      - { series: 'usher_finding{job="asleep",severity="warning",code="discovery"}', values: 1+0x30 }
      - { series: 'usher_finding{job="healthy",severity="warning",code="no_ready_pod",model="a"}', values: 1+0x30 }
      - { series: 'usher_finding{job="healthy",severity="error",code="draining"}', values: 1+0x30 }
      - { series: 'usher_queue_requests{job="asleep"}', values: 0+0x30 }

      - { series: 'usher_fail_open_total{job="open"}', values: 0+5x30 }
      - { series: 'usher_fail_closed_total{job="closed"}', values: 0+5x30 }
      - { series: 'usher_uninspected_total{job="uploads"}', values: 0+10x30 }
      - { series: 'usher_requests_total{job="uploads",outcome="served"}', values: 0+100x30 }
      - { series: 'usher_pool_ready_pods{job="empty"}', values: 0+0x30 }
      - { series: 'usher_queue_requests{job="empty"}', values: 3+0x30 }
      - { series: 'usher_finding{job="empty",severity="error",code="no_ready_pod"}', values: 1+0x30 }
      - { series: 'usher_finding{job="errors",severity="error",code="pods_failing",model="a"}', values: 1+0x30 }
      - { series: 'usher_finding{job="full",severity="warning",code="pool_full",model="a"}', values: 1+0x30 }
      - { series: 'usher_pool_ready_pods{job="full"}', values: 4+0x30 }
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="UsherFailingOpen",job="open"}', value: 1 }
          - { labels: '{alertname="UsherFailingClosed",job="closed"}', value: 1 }
          - { labels: '{alertname="UsherBodiesNotInspected",job="uploads"}', value: 1 }
          - { labels: '{alertname="UsherError",job="empty"}', value: 1 }
          - { labels: '{alertname="UsherError",job="errors"}', value: 1 }
          - { labels: '{alertname="UsherWarning",job="full"}', value: 1 }
