task:
  name: centernet
  version: '1'
data:
  root: things
  size:
  - 64
  - 64
  classes: []
  fit: stretch
  format: auto
  splits: []
  sha256: null
model:
  backbone: small
  pretrained: false
  width: 4
  depth: 1
  neck_width: 8
  stride: 8
  max_detections: 10
  threshold: 0.01
  mirror: 'off'
augment:
  horizontal_flip: 0.5
  vertical_flip: 0.0
  scale:
  - 0.6
  - 1.4
  shift: 0.1
  min_visible: 0.25
  colour: 0.2
  hue: 0.0
  blur: 0.0
  blur_sigma: 1.5
  rotation: 0.0
  outline: ellipse
  transpose: 0.0
  mosaic: 0.0
train:
  seed: 0
  epochs: null
  steps: 206
  batch_size: 4
  drop_last: false
  accumulate: 1
  clip: null
  precision: auto
  sync_batchnorm: true
  freeze: []
  ema: null
  swa: null
  swa_every: 1 epoch
  swa_batches: 200
  nonfinite: fail
  nonfinite_limit: 10
optim:
  name: sgd
  lr: 0.01
  no_decay: false
  momentum: 0.9
schedule:
  name: constant
  warmup: 'off'
finetune:
  source: null
  ignore: []
  rename: []
eval:
  metric: map
  mode: max
  limit: null
  patience: null
  every: 100 steps
  first: false
  batch_size: null
run:
  name: detector
  experiment: runner
  tags: []
  note: null
  sweep: null
save:
  every: 10 min
  keep: 1
log:
  scalars: 2 steps
  images: 'off'
  parameters: []
  histograms: null
  system: 30 s
tracking:
  mlflow: 'off'
system:
  device: cpu
  processes: auto
  workers: 0
  cache: auto
  compile: false
  channels_last: auto
  deterministic: false
loss:
  heatmap: 1.0
  size: 5.0
  offset: 0.5
