# docs/deployment.md explains these.

image:
  repository: ""  # Required: where you pushed the image
  tag: ""  # By default the chart's appVersion, with -cuda if gpu.enabled. May end in @sha256:...
  pullPolicy: IfNotPresent
  pullSecrets: []  # Names of Secrets

# Any mix of the three sources. With none, the example is served.
models:
  paths: []  # In the image, or in volumeMounts
  claim:
    name: ""  # A PersistentVolumeClaim with a model or a folder of models
    subPath: ""
  downloads: {}  # NAME: an https://, http://, s3://, gs:// or az:// address

downloader:
  image: rclone/rclone:1.73.3
  secret: ""  # A Secret of environment variables, such as AWS_ACCESS_KEY_ID

# The server's configuration file; see docs/configuration.md.
config:
  log_format: json

apiKeys:
  secret: ""  # A Secret with one key a line. Without it, whoever reaches the Service may call it
  key: keys

replicas: 2
resources:
  requests:
    cpu: 1  # Also the number of threads, unless there is a limit or config.threads
    memory: 1Gi

gpu:
  enabled: false  # A pod that then cannot use its GPU exits
  resource: nvidia.com/gpu
  runtimeClassName: ""
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  cpuPercent: 70  # Of the request. 0 leaves CPU out
  queueDepth: 0  # Waiting requests a pod. Needs a custom metrics adapter

rollout:
  maxSurge: 1
  maxUnavailable: 0
  startupSeconds: 600  # To convert and load the models
  preStopSeconds: 10  # For proxies to learn that a pod is leaving

service:
  type: ClusterIP
  port: 8080
  annotations: {}

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: false
  from: []  # Peers admitted besides this namespace's pods, such as the ingress and Prometheus

# For the Prometheus Operator, and Grafana's dashboard sidecar.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  apiKey:  # With apiKeys, only a scrape that sends one gets the statistics of tensors' values
    secret: ""  # A Secret whose entry holds just one of the keys
    key: key
prometheusRule: {enabled: false, labels: {}}
dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

test:
  requests: {}  # NAME: an inference request for `helm test`, where zeros will not do

serviceAccountName: ""  # An existing one, such as for a cloud's workload identity
podSecurityContext: {runAsUser: 65532, runAsGroup: 65532}
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
affinity: {}
tolerations: []
spreadOver: [kubernetes.io/hostname, topology.kubernetes.io/zone]
env: []
volumes: []
volumeMounts: []
