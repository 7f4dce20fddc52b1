# Put in keys of your own, and keep the file out of version control. After a change, restart the gateways.
apiVersion: v1
kind: Secret
metadata:
  name: usher-keys
stringData:
  api-key: SERVER-KEY
  http-filters.yaml: |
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
    - name: check_key
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.common.matching.v3.ExtensionWithMatcher
        extension_config:
          name: envoy.filters.http.api_key_auth
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.api_key_auth.v3.ApiKeyAuth
            credentials:
              - {client: search, key: SEARCH-KEY}
              - {client: support, key: SUPPORT-KEY}
            # OpenAI's clients use the first, and Anthropic's the second.
            key_sources: [{header: authorization}, {header: x-api-key}]
            forwarding: {header: x-usher-tenant, hide_credentials: true}
        # A browser sends its preflight without a key.
        xds_matcher:
          matcher_tree:
            input:
              name: method
              typed_config:
                "@type": type.googleapis.com/envoy.type.matcher.v3.HttpRequestHeaderMatchInput
                header_name: ":method"
            exact_match_map:
              map:
                OPTIONS:
                  action:
                    name: skip
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.common.matcher.action.v3.SkipFilter
    - name: add_server_key
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
        mutations:
          request_mutations:
            # So that `objectives` in usher's config can give each team a priority.
            - append:
                header: {key: x-llm-d-inference-objective, value: "%REQ(x-usher-tenant)%"}
            - append:
                header: {key: authorization, value: Bearer SERVER-KEY}
                append_action: OVERWRITE_IF_EXISTS_OR_ADD
