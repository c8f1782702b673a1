task:
  name: regression_task.py:Regression
  version: '1'
  width: 8
  gain: 1.0
data:
  count: 22
  noise: 0.1
train:
  seed: 3
  epochs: null
  steps: 12
  batch_size: 8
  drop_last: false
  accumulate: 2
  clip: 1.0
  precision: auto
  sync_batchnorm: true
  freeze: []
  ema: 0.8
  swa: null
  swa_every: 1 epoch
  swa_batches: 200
  nonfinite: fail
  nonfinite_limit: 10
optim:
  name: adamw
  lr: 0.02
  no_decay: false
schedule:
  name: cosine
  warmup: 2 steps
  final: 0.0
finetune:
  source: null
  ignore: []
  rename: []
eval:
  metric: error
  mode: min
  limit: null
  patience: null
  every: 4 steps
  first: false
  batch_size: null
run:
  name: regression
  experiment: runner
  tags:
  - kind=own
  note: null
  sweep: null
save:
  every: 10 min
  keep: 3
log:
  scalars: 1 step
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
optim.head:
  match:
  - head
  lr: 0.01
callbacks.counter:
  every: null
callbacks:
  counter: regression_task.py:Counter
