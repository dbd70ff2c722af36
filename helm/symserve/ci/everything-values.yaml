image:
  repository: symserve
  tag: "1.10"
  pullSecrets: [registry]
models:
  paths: [/opt/symserve/examples/digits]
  claim: {name: models, subPath: production}
  downloads:
    faces: s3://models/faces/
    scenes: https://models.example/scenes.onnx
downloader:
  secret: storage
config:
  limits:
    body_bytes: 16777216
    shutdown_seconds: 20
apiKeys:
  secret: symserve-keys
resources:
  limits: {cpu: 2, memory: 4Gi}
autoscaling:
  enabled: true
  queueDepth: 4
service:
  port: 80
  annotations: {team: vision}
ingress:
  enabled: true
  host: symserve.example
  className: traefik
  tlsSecret: symserve-tls
networkPolicy:
  enabled: true
  from:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
serviceMonitor:
  enabled: true
  labels: {release: prometheus}
  apiKey: {secret: symserve-keys, key: prometheus}
prometheusRule: {enabled: true, labels: {release: prometheus}}
dashboard: {enabled: true}
serviceAccountName: default
podAnnotations: {team: vision}
podLabels: {team: vision}
nodeSelector: {kubernetes.io/arch: amd64}
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 1
        preference:
          matchExpressions: [{key: fast, operator: Exists}]
tolerations: [{key: inference, operator: Exists}]
env: [{name: TZ, value: UTC}]
volumes: [{name: scratch, emptyDir: {}}]
volumeMounts: [{name: scratch, mountPath: /scratch}]
