# Four simulated model servers, for a cluster without GPUs. Put in your own image, and install the chart with
# --set pool.selector=app=sim-server.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sim-server
spec:
  replicas: 4
  selector:
    matchLabels: {app: sim-server}
  template:
    metadata:
      labels: {app: sim-server}
    spec:
      automountServiceAccountToken: false
      # A Service named usher would set USHER_* variables, which usher reads as flags.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: registry.example.com/usher:0.1.0
          args: [sim-server, "--listen=0.0.0.0:8000"]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          # usher stops picking a pod as soon as it is deleted. This is the time in which its open streams finish.
          lifecycle:
            preStop:
              sleep: {seconds: 25}
          resources:
            requests: {cpu: 20m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
