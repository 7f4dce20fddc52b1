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
        - remove: x-usher-overflow
        - remove: x-prefiller-host-port
        - remove: x-encoder-hosts-ports
        - remove: x-kv-cache-source-host-port
        - remove: x-data-parallel-host-port
        - remove: x-override-bootstrap-host
        - remove: x-override-bootstrap-port
        - remove: x-override-bootstrap-room
        - remove: x-override-disagg-prefill-dp-rank

# The default is five minutes, and a reply that is not streamed may be silent for longer.
stream_idle_timeout: 3600s

# Small, so that many uploads at once take little memory. Envoy 1.36 answers 413 to a larger body whatever the route says,
# so before 1.40 set this and the listener's per_connection_buffer_limit_bytes to 33554432.
http2_protocol_options: { initial_stream_window_size: 262144 }

http_filters:
  # After your authentication and just before the router. Disable it on routes that do not lead to the pool.
  - name: usher
    config_discovery:
      config_source: { path_config_source: { path: /run/usher/filter.yaml } }
      type_urls: [type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm]
  - name: envoy.filters.http.router
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
