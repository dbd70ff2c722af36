# A server on a network, with keys, TLS and a folder of models. Change the paths and the models.

paths: [/srv/models] # NAME.onnx, NAME.mar, NAME/1/model.onnx and so on
host: 0.0.0.0
port: 8443

api_keys_file: /etc/symserve/keys # one on each line; probes and /metrics need none
tls_cert: /etc/symserve/tls.crt
tls_key: /etc/symserve/tls.key
model_control: false # whether a client with a key may load and unload models

log_format: json
watch_seconds: 5 # a changed file must stay the same for about this long before it is loaded

limits:
  body_bytes: 16_777_216
  queue_length: 256 # for each model; past it, 429
  shutdown_delay_seconds: 5 # time for a load balancer to see that the server is not ready

models:
  # An ONNX classifier from another exporter, which takes JPEG and PNG files.
  resnet50:
    device: cuda:0 # the server does not start without it
    labels: /srv/labels/imagenet.txt
    preprocessing:
      resize: 256
      crop: 224
      scale: 0.00392157
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
      softmax: true

  # An MXNet checkpoint, converted as it loads, that returns an inner layer.
  faces:
    shapes:
      data: [N, 3, 112, 112]
    outputs: [fc1]

  # Clients pin a version, so each numbered folder stays loaded.
  ranker:
    versions: all
    threads: 1
    monitor:
      enabled: false
