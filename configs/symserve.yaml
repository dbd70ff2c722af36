# A first configuration, and the one that `make serve` passes to `symserve serve --config`.
# Flags and SYMSERVE_* variables override it. docs/configuration.md lists every key.

# Models, or folders of them. Relative paths start from this file's folder.
paths:
  - ../examples/digits

host: 127.0.0.1
port: 8080

# For every model, unless it says otherwise below.
device: auto # cpu, cuda or cuda:N
monitor:
  enabled: true

# By the name under which a model is served.
models:
  digits:
    threads: 1 # so small a model gains nothing from more
    labels: [zero, one, two, three, four, five, six, seven, eight, nine]
    preprocessing: # with this, it takes images as well as tensors
      scale: 0.0627451 # 16/255, since it was trained on pixels from 0 to 16
