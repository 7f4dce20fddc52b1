# usher in the namespace `usher`, in front of that namespace's pods with the label app=sim-server.
# Put in your own image, --endpoint-selector and --endpoint-target-ports. Made by deploy/manifests.sh from the chart.
# Unlike the chart, this runs no Valkey, whose password would be public. docs/reference/replicas.md says how to name your own.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: usher
  namespace: "usher"
  labels:
    app.kubernetes.io/name: usher
    app.kubernetes.io/instance: "usher"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: usher
      app.kubernetes.io/instance: "usher"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: usher
  namespace: "usher"
  labels:
    app.kubernetes.io/name: usher
    app.kubernetes.io/instance: "usher"
    app.kubernetes.io/version: "0.1.0"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: usher
  namespace: "usher"
  labels:
    app.kubernetes.io/name: usher
    app.kubernetes.io/instance: "usher"
    app.kubernetes.io/version: "0.1.0"
data:
  usher.yaml: |
    {}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: usher
  namespace: "usher"
  labels:
    app.kubernetes.io/name: usher
    app.kubernetes.io/instance: "usher"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: usher
  namespace: "usher"
  labels:
    app.kubernetes.io/name: usher
    app.kubernetes.io/instance: "usher"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: usher}
subjects:
  - {kind: ServiceAccount, name: usher, namespace: "usher"}
---
apiVersion: v1
kind: Service
metadata:
  name: usher
  namespace: "usher"
  labels:
    app.kubernetes.io/name: usher
    app.kubernetes.io/instance: "usher"
    app.kubernetes.io/version: "0.1.0"
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: usher
    app.kubernetes.io/instance: "usher"
  ports:
    - name: http
      port: 80
      targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: usher
  namespace: "usher"
  labels:
    app.kubernetes.io/name: usher
    app.kubernetes.io/instance: "usher"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      app.kubernetes.io/name: usher
      app.kubernetes.io/instance: "usher"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: usher
        app.kubernetes.io/name: usher
        app.kubernetes.io/version: 0.1.0
      annotations:
        checksum/config: da74b6c99e069790a3b72273d200da720df442807cacb3c75f184bb96fba0584
        kubectl.kubernetes.io/default-container: usher
    spec:
      serviceAccountName: usher
      # Only the usher container mounts the token.
      automountServiceAccountToken: false
      # A Service named usher would set USHER_* variables, which usher reads as flags.
      enableServiceLinks: false
      # The drain's deadline, and a moment for the processes to exit.
      terminationGracePeriodSeconds: 605
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: init
          image: "registry.example.com/usher:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - init
            - --dir=/run/usher
            - --listen=0.0.0.0:8080
            - --health-listen=0.0.0.0:8081
            - --envoy-admin=127.0.0.1:9901
            - --envoy-memory-limit=$(ENVOY_MEMORY_LIMIT)
            - --copy-binary
            - "--path=/api/chat"
            - "--path=/api/embed"
            - "--path=/api/generate"
            - "--path=/api/tags"
            - "--path=/apply-template"
            - "--path=/chat/completions"
            - "--path=/chat_tokenize"
            - "--path=/classify"
            - "--path=/cohere/v2/chat"
            - "--path=/completion"
            - "--path=/completions"
            - "--path=/detokenize"
            - "--path=/embedding"
            - "--path=/embeddings"
            - "--path=/encode"
            - "--path=/generate"
            - "--path=/generate_stream"
            - "--path=/generative_scoring"
            - "--path=/health"
            - "--path=/inference/v1/generate"
            - "--path=/infill"
            - "--path=/invocations"
            - "--path=/models"
            - "--path=/pooling"
            - "--path=/rerank"
            - "--path=/reranking"
            - "--path=/responses"
            - "--path=/score"
            - "--path=/tokenize"
            - "--path=/v1/audio/speech"
            - "--path=/v1/audio/transcriptions"
            - "--path=/v1/audio/translations"
            - "--path=/v1/chat/completions"
            - "--path=/v1/chat/completions/batch"
            - "--path=/v1/chat/completions/derender"
            - "--path=/v1/chat/completions/render"
            - "--path=/v1/classify"
            - "--path=/v1/completions"
            - "--path=/v1/completions/derender"
            - "--path=/v1/completions/render"
            - "--path=/v1/decisions"
            - "--path=/v1/detokenize"
            - "--path=/v1/embeddings"
            - "--path=/v1/images/*/content"
            - "--path=/v1/images/edits"
            - "--path=/v1/images/generations"
            - "--path=/v1/meshes"
            - "--path=/v1/meshes/*"
            - "--path=/v1/messages"
            - "--path=/v1/messages/count_tokens"
            - "--path=/v1/messages/render"
            - "--path=/v1/models"
            - "--path=/v1/models/*"
            - "--path=/v1/realtime"
            - "--path=/v1/rerank"
            - "--path=/v1/reranking"
            - "--path=/v1/responses"
            - "--path=/v1/responses/*"
            - "--path=/v1/score"
            - "--path=/v1/systemone"
            - "--path=/v1/tokenize"
            - "--path=/v1/videos"
            - "--path=/v1/videos/*"
            - "--path=/v2/embed"
            - "--path=/v2/models/*/generate"
            - "--path=/v2/models/*/generate_stream"
            - "--path=/v2/models/*/infer"
            - "--path=/v2/models/*/versions/*/generate"
            - "--path=/v2/models/*/versions/*/generate_stream"
            - "--path=/v2/models/*/versions/*/infer"
            - "--path=/v2/rerank"
          env:
            - name: ENVOY_MEMORY_LIMIT
              valueFrom:
                resourceFieldRef: {containerName: envoy, resource: limits.memory}
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          volumeMounts:
            - {name: shared, mountPath: /run/usher}
            - {name: config, mountPath: /etc/usher/config, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
        - name: usher
          image: "registry.example.com/usher:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --dir=/run/usher
            - --supervise
            - --metrics-listen=0.0.0.0:9090
            - --debug-listen=127.0.0.1:9091
            - --pool-namespace=usher
            - "--endpoint-selector=app=sim-server"
            - --endpoint-target-ports=8000
            - --config=/etc/usher/config/usher.yaml
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_UID
              valueFrom:
                fieldRef: {fieldPath: metadata.uid}
            # Variables, so that the flags can still be given.
            - {name: USHER_QUEUE_MAX_BYTES, value: "256Mi"}
            - {name: USHER_USAGE_FILE, value: /run/usher/usage.db}
          ports:
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          # A sidecar container: it starts before Envoy and stops after it. It has no other probe, since a pod leaves its Service
          # while any container is unready or restarting, and Envoy can serve without this one.
          restartPolicy: Always
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          volumeMounts:
            - {name: shared, mountPath: /run/usher}
            - {name: config, mountPath: /etc/usher/config, readOnly: true}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
      containers:
        - name: envoy
          image: "docker.io/envoyproxy/envoy:distroless-v1.40.2"
          imagePullPolicy: IfNotPresent
          command: [/usr/local/bin/envoy]
          args:
            - --config-path
            - /run/usher/envoy.yaml
            - --concurrency
            - $(CPUS)
            - --log-level
            - "warn"
            - --drain-time-s
            - "1"
            - --drain-strategy
            - immediate
            - --disable-hot-restart
          env:
            - name: CPUS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          ports:
            - {name: http, containerPort: 8080}
            - {name: envoy-health, containerPort: 8081}
          readinessProbe:
            httpGet: {path: /ready, port: envoy-health}
            periodSeconds: 2
            timeoutSeconds: 2
          # The kernel would accept a connection for a frozen Envoy. This page needs a worker and the main thread.
          livenessProbe:
            httpGet: {path: "/stats/prometheus?filter=server.live", port: envoy-health}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
            # It could not drain, and would otherwise get the pod's whole grace period.
            terminationGracePeriodSeconds: 5
          lifecycle:
            preStop:
              exec:
                command:
                  - /run/usher/usher
                  - drain
                  - --envoy-admin=127.0.0.1:9901
                  - --drain-grace=5s
                  - --drain-timeout=600s
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 250m
              memory: 256Mi
          volumeMounts:
            - {name: shared, mountPath: /run/usher, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
      volumes:
        - name: shared
          emptyDir: {}
        - name: config
          configMap: {name: usher}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: usher
              app.kubernetes.io/instance: "usher"
