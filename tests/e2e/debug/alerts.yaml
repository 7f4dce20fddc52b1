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
      - { series: 'usher_discovery_problem{job="asleep"}', values: 1+0x30 }
      - { series: 'usher_queue_requests{job="asleep"}', values: 0+0x30 }

      - { series: 'usher_fail_open_total{job="open"}', values: 0+5x30 }
      - { series: 'usher_fail_closed_total{job="closed"}', values: 0+5x30 }
      - { series: 'usher_uninspected_total{job="uploads"}', values: 0+10x30 }
      - { series: 'usher_requests_total{job="uploads",outcome="served"}', values: 0+100x30 }
      - { series: 'usher_pool_ready_pods{job="empty"}', values: 0+0x30 }
      - { series: 'usher_queue_requests{job="empty"}', values: 3+0x30 }
      - { series: 'usher_requests_total{job="errors",outcome="served"}', values: 0+90x30 }
      - { series: 'usher_requests_total{job="errors",outcome="failed"}', values: 0+10x30 }
      - { series: 'usher_time_to_first_token_seconds_bucket{job="slow",le="10"}', values: 0+50x30 }
      - { series: 'usher_time_to_first_token_seconds_bucket{job="slow",le="20"}', values: 0+100x30 }
      - { series: 'usher_time_to_first_token_seconds_bucket{job="slow",le="+Inf"}', values: 0+100x30 }
      - { series: 'usher_pool_saturation_ratio{job="full"}', values: 1+0x30 }
      - { series: 'usher_queue_requests{job="full"}', values: 3+0x30 }
      - { series: 'usher_pool_endpoints{job="ejected",state="ejected"}', values: 1+0x30 }
      - { series: 'usher_pool_endpoints{job="failing",state="failing"}', values: 1+0x30 }
      - { series: 'usher_model_ready_pods{job="models",model="a"}', values: 0+0x30 }
      - { series: 'usher_model_queue_requests{job="models",model="a"}', values: 3+0x30 }
      - { series: 'usher_model_saturation_ratio{job="models",model="b"}', values: 1+0x30 }
      - { series: 'usher_model_queue_requests{job="models",model="b"}', values: 3+0x30 }
      - { series: 'usher_sharing_up{job="models"}', values: 0+0x30 }
      - { series: 'usher_config_last_reload_successful{job="models"}', values: 0+0x30 }
      - { series: 'usher_scrape_failures_total{job="blind"}', values: 0+100x30 }
      - { series: 'usher_discovery_problem{job="stale"}', values: 1+0x30 }
      - { series: 'usher_pool_ready_pods{job="stale"}', values: 4+0x30 }
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="UsherFailingOpen",job="open"}', value: 1 }
          - { labels: '{alertname="UsherFailingClosed",job="closed"}', value: 1 }
          - { labels: '{alertname="UsherBodiesNotInspected",job="uploads"}', value: 1 }
          - { labels: '{alertname="UsherNoReadyPods",job="empty"}', value: 1 }
          - { labels: '{alertname="UsherHighErrorRate",job="errors"}', value: 1 }
          - { labels: '{alertname="UsherSlowFirstToken",job="slow"}', value: 1 }
          - { labels: '{alertname="UsherPoolSaturated",job="full"}', value: 1 }
          - { labels: '{alertname="UsherEndpointsEjected",job="ejected"}', value: 1 }
          - { labels: '{alertname="UsherEndpointsFailing",job="failing"}', value: 1 }
          - { labels: '{alertname="UsherModelHasNoPods",job="models"}', value: 1 }
          - { labels: '{alertname="UsherModelSaturated",job="models"}', value: 1 }
          - { labels: '{alertname="UsherSharingDown",job="models"}', value: 1 }
          - { labels: '{alertname="UsherConfigNotReloaded",job="models"}', value: 1 }
          - { labels: '{alertname="UsherScrapesFailing",job="blind"}', value: 1 }
          - { labels: '{alertname="UsherDiscoveryProblem",job="stale"}', value: 1 }
