# Add to the routes of your virtual host.

# Model servers have admin routes under /v1/ too, so only these are forwarded. Add any others that your clients use.
- match:
    prefix: /v1/
    headers:
      - { name: ":path", invert_match: true, string_match: { prefix: /v1/audio/ } }
      - { name: ":path", invert_match: true, string_match: { prefix: /v1/chat/completions } }
      - { name: ":path", invert_match: true, string_match: { prefix: /v1/completions } }
      - { name: ":path", invert_match: true, string_match: { prefix: /v1/embeddings } }
      - { name: ":path", invert_match: true, string_match: { prefix: /v1/images/ } }
      - { name: ":path", invert_match: true, string_match: { prefix: /v1/messages } }
      - { name: ":path", invert_match: true, string_match: { prefix: /v1/models } }
      - { name: ":path", invert_match: true, string_match: { prefix: /v1/realtime } }
      - { name: ":path", invert_match: true, string_match: { prefix: /v1/rerank } }
      - { name: ":path", invert_match: true, string_match: { prefix: /v1/responses } }
      - { name: ":path", invert_match: true, string_match: { prefix: /v1/score } }
  direct_response: { status: 404 }
  typed_per_filter_config:
    usher: { "@type": type.googleapis.com/envoy.config.route.v3.FilterConfig, disabled: true }
# A server may decode a path, and then find a way up.
- match: { safe_regex: { regex: '/v1/.*(\.|%2[eE]){2}.*' } }
  direct_response: { status: 404 }
  typed_per_filter_config:
    usher: { "@type": type.googleapis.com/envoy.config.route.v3.FilterConfig, disabled: true }

# The sidecar has this request's response, from a service outside the pool.
- match:
    prefix: /v1/
    headers: [{ name: x-usher-overflow, present_match: true }]
  request_body_buffer_limit: 67108864
  route: { cluster: usher_overflow, timeout: 0s }

# For uploads that the filter has no room to hold: without retries, Envoy keeps no copy of the body.
- match:
    prefix: /v1/
    headers: [{ name: x-usher-unbuffered, present_match: true }]
  request_headers_to_remove: [x-usher-unbuffered]
  route: { cluster: usher_pool, timeout: 0s }

- match: { prefix: /v1/ }
  # Above the filter's inspection limit (16 MiB) plus the listener's per_connection_buffer_limit_bytes.
  request_body_buffer_limit: 67108864
  route:
    cluster: usher_pool
    timeout: 0s
    # The filter's list covers exactly these four attempts.
    retry_policy:
      retry_on: connect-failure,refused-stream,reset-before-request
      num_retries: 3
