# Add to the routes of your virtual host. Narrow the prefix in both to the paths that clients may reach.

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
