description: The study fashion_cnn, cut down for a CPU.
data: {name: fashion_mnist, n: 3000, test: 2000, validation: 1000}
model: cnn
prior: jensen_gap
inference:
  name: map
  optimizer: {name: adamw, weight_decay: 0.01}
  schedule: {name: warmup_cosine, warmup_steps: 20}
  learning_rate: 0.01
  batch_size: 64
  epochs: 8
  patience: 3
grid:
  prior.strength: [0, 1]
  seed: 0..1
run: {x64: false}
