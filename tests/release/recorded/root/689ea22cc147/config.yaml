task:
  name: classify
  version: '1'
data:
  root: things/photos
  size:
  - 32
  - 32
  classes: []
  fit: crop
  test_share: 0.2
  val_share: 0.2
model:
  backbone: small
  pretrained: false
  width: 4
  grid: 1
  dropout: 0.0
  label_smoothing: 0.0
  class_weights: []
  mirror: false
augment:
  horizontal_flip: 0.5
  vertical_flip: 0.0
  scale:
  - 0.8
  - 1.25
  shift: 0.1
  rotation: 0.0
  colour: 0.2
  hue: 0.0
train:
  seed: 0
  epochs: null
  steps: 30
  batch_size: 8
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
  name: adamw
  lr: 0.01
  no_decay: false
schedule:
  name: constant
  warmup: 'off'
finetune:
  source: null
  ignore: []
  rename: []
eval:
  metric: accuracy
  mode: max
  limit: null
  patience: null
  every: 15 steps
  first: false
  batch_size: null
run:
  name: classifier
  experiment: runner
  tags: []
  note: null
  sweep: null
save:
  every: 10 min
  keep: 1
log:
  scalars: 10 steps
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
  class: 1.0
