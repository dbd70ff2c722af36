image:
  repository: symserve
gpu:
  enabled: true
  runtimeClassName: nvidia
