# Add to static_resources.clusters. The bootstrap also needs a `node` with an id and a cluster.

- name: usher_pool
  type: EDS
  eds_cluster_config:
    eds_config: { path_config_source: { path: /run/usher/endpoints.json } }
  connect_timeout: 4s
  load_balancing_policy:
    policies:
      - typed_extension_config:
          name: envoy.load_balancing_policies.override_host
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.override_host.v3.OverrideHost
            override_host_sources: [{ header: x-gateway-destination-endpoint }]
            fallback_policy:
              policies:
                - typed_extension_config:
                    name: envoy.load_balancing_policies.least_request
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.least_request.v3.LeastRequest
  typed_extension_protocol_options:
    envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
      "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
      explicit_http_config: { http_protocol_options: {} }
      # Shorter than vLLM's 5 s.
      common_http_protocol_options: { idle_timeout: 4s }
  circuit_breakers:
    thresholds:
      - { max_connections: 100000, max_pending_requests: 100000, max_requests: 100000, max_retries: 100000 }

- name: usher_sidecar
  connect_timeout: 1s
  load_assignment:
    cluster_name: usher_sidecar
    endpoints:
      - lb_endpoints:
          - endpoint: { address: { pipe: { path: /run/usher/usher.sock } } }
  circuit_breakers:
    thresholds:
      - { max_connections: 512, max_pending_requests: 100000, max_requests: 100000, max_retries: 100000 }

- name: usher_overflow
  connect_timeout: 1s
  load_assignment:
    cluster_name: usher_overflow
    endpoints:
      - lb_endpoints:
          - endpoint: { address: { pipe: { path: /run/usher/usher.sock } } }
  circuit_breakers:
    thresholds:
      - { max_connections: 100000, max_pending_requests: 100000, max_requests: 100000 }
