name: old
description: ''
data:
  name: /data/weights_3/old.csv
  files: []
  target: y
  group: null
  by: [site]
  exposure: null
  trials: null
  event: null
  stderr: null
  weight: w
  levels: []
  standardise: null
  read:
    delimiter: null
    decimal: null
    encoding: null
    header_row: null
    sheet: null
    missing: [-999]
    quotes: null
    dates: null
  n: null
  test: 0
  pool: 0
  train_on_pool: false
model: {name: auto}
prior:
  name: none
  strength: 1.0
  reference: train
  held_out: 0.5
  noise: 0.1
  copies: 4
  base: normal
  file: null
  tilt_weight: null
  vague: 0.0
  allow_code: false
  base_scale: 10.0
  spare: []
inference: {name: map, optimizer: null, learning_rate: 0.01, max_steps: 5000, 
    batch_size: null}
learn:
  family: {name: auto}
  method: family
  flexible: false
  varying: []
  time: null
  time_origin: calendar
  warp: auto
  curve: null
  center_scale: null
  spread_scale: null
  task_rows: null
  tilt_weight: null
  inner: auto
  num_tasks: 64
  validation: 0.25
  num_steps: 1000
  learning_rate: 0.03
  learn_noise: false
  learn_lam: false
  vague: 0.0
task: fit
seed: 0
likelihood: auto
lam: 1.0
temperature: 1.0
select:
  strength: []
  lam: []
  by: cross_validation
  folds: 5
  average: false
draws: 1000
log_marginal: false
annealing: {num_runs: 16, num_particles: 64, num_moves: 3, max_stages: 1000}
delta: 0.05
repeats: null
certify:
  method: pac_bayes
  test_fraction: 0.5
  independent: false
  loss: error
  prior_fraction: 0.3
  shape: isotropic
  scales: []
  base_scale: null
  floor: 0.001
  num_steps: 300
  learning_rate: 0.03
  num_draws: 200000
  reuse_rows: false
metrics: []
arms: {}
grid: []
plot:
  x: null
  y: []
  log_y: false
run: {device: auto, x64: true, matmul_precision: highest, preallocate: false, 
    chunk_size: null, memory_gb: 2.0, checkpoint_seconds: 60.0, 
    compilation_cache: true}
slurm: null
callbacks: []
prior_files: {}
