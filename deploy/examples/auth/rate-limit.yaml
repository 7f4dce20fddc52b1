# Chart values, to be given with one of the other examples: each team may send 600 requests a minute to each gateway,
# and 60 at once.
rateLimitFilters:
  - name: envoy.filters.http.local_ratelimit
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit
      stat_prefix: teams
      filter_enabled: {default_value: {numerator: 100}}
      filter_enforced: {default_value: {numerator: 100}}
      rate_limits:
        - actions: [{request_headers: {header_name: x-usher-tenant, descriptor_key: team}}]
      descriptors:
        # An entry without a value gives each team a bucket of its own.
        - entries: [{key: team}]
          token_bucket: {max_tokens: 60, tokens_per_fill: 600, fill_interval: 60s}
      max_dynamic_descriptors: 1000
      # For requests without a team.
      token_bucket: {max_tokens: 60, tokens_per_fill: 600, fill_interval: 60s}
      always_consume_default_token_bucket: false
      response_headers_to_add:
        - header: {key: retry-after, value: "1"}
