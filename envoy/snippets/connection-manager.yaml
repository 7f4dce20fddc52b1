# Merge into the HttpConnectionManager of your listener. Needs Envoy 1.36 or later, with the V8 wasm runtime.
# /run/usher is the --dir of `usher init` and `usher serve`. The envoy.yaml there gives the reason for each setting.

# Keeps a client from naming its own destination, even when the filter is dead.
early_header_mutation_extensions:
  - name: envoy.http.early_header_mutation.header_mutation
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
      mutations:
        - remove: x-gateway-destination-endpoint
        - remove: x-usher-unbuffered

# The default is five minutes, and a reply that is not streamed may be silent for longer.
stream_idle_timeout: 3600s

# Envoy 1.36 lets a filter hold no more of a body than this, whatever the route says. On that version, also set the
# listener's per_connection_buffer_limit_bytes to the same, or bodies over 1 MiB get 413.
http2_protocol_options: { initial_stream_window_size: 33554432, initial_connection_window_size: 33554432 }

http_filters:
  # After your authentication and just before the router. Disable it on routes that do not lead to the pool.
  - name: usher
    config_discovery:
      config_source: { path_config_source: { path: /run/usher/filter.yaml } }
      type_urls: [type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm]
  - name: envoy.filters.http.router
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
