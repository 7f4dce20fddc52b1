# Chart values: a service of yours sees each request's path and `authorization` header, and not its body. It answers 200 to
# let the request pass, and names the tenant and the priority in its response's headers.
usher:
  extraArgs: ["--trust-headers=tenant,priority"]
httpFilters:
  # Only the filters below may say who a client is.
  - name: forget_claims
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
      mutations:
        request_mutations:
          - remove: x-usher-tenant
          - remove: x-usher-priority
          - remove: x-llm-d-inference-fairness-id
          - remove: x-gateway-inference-fairness-id
          - remove: x-llm-d-inference-objective
          - remove: x-gateway-inference-objective
  - name: envoy.filters.http.ext_authz
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
      status_on_error: {code: ServiceUnavailable}
      http_service:
        server_uri: {uri: "http://authorizer.auth:8080", cluster: authorizer, timeout: 1s}
        authorization_response:
          allowed_upstream_headers:
            patterns: [{exact: x-usher-tenant}, {exact: x-usher-priority}]
envoyClusters:
  - name: authorizer
    type: STRICT_DNS
    dns_lookup_family: V4_PREFERRED
    load_assignment:
      cluster_name: authorizer
      endpoints:
        - lb_endpoints:
            - endpoint: {address: {socket_address: {address: authorizer.auth, port_value: 8080}}}
