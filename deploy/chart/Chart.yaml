apiVersion: v2
name: usher
description: A gateway that sends each LLM request to the model server that will answer it soonest
type: application
version: 0.1.0
appVersion: 0.1.0
# For sidecar containers, and the sleep action of a preStop hook.
kubeVersion: ">=1.30.0-0"
