# Chart values: each team has an API key, and only the gateway has that of the model servers.
# The keys are in api-keys-secret.yaml.
usher:
  extraArgs: ["--trust-headers=tenant,objective"]
httpFiltersSecret: {name: usher-keys, key: http-filters.yaml}
modelServer:
  apiKeySecret: {name: usher-keys, key: api-key}
