# Chart values: clients bring a JWT from your identity provider. Its claim `team` is the tenant, and `priority` the priority.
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
  - name: envoy.filters.http.jwt_authn
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
      # A browser sends its preflight without a token.
      bypass_cors_preflight: true
      providers:
        company:
          issuer: https://login.example.com
          audiences: [llm]
          remote_jwks:
            http_uri: {uri: "https://login.example.com/.well-known/jwks.json", cluster: login, timeout: 5s}
            cache_duration: 600s
            # The gateway then starts even while the provider is down.
            async_fetch: {fast_listener: true}
          claim_to_headers:
            - {claim_name: team, header_name: x-usher-tenant}
            - {claim_name: priority, header_name: x-usher-priority}
      rules:
        - match: {prefix: /}
          requires: {provider_name: company}
envoyClusters:
  - name: login
    type: LOGICAL_DNS
    dns_lookup_family: V4_PREFERRED
    load_assignment:
      cluster_name: login
      endpoints:
        - lb_endpoints:
            - endpoint: {address: {socket_address: {address: login.example.com, port_value: 443}}}
    transport_socket:
      name: envoy.transport_sockets.tls
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
        sni: login.example.com
        common_tls_context:
          tls_params: {tls_maximum_protocol_version: TLSv1_3}
          validation_context:
            trusted_ca: {filename: /etc/ssl/certs/ca-certificates.crt}
            match_typed_subject_alt_names: [{san_type: DNS, matcher: {exact: login.example.com}}]
