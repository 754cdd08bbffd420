description: A CNN on all of Fashion-MNIST, with the Jensen gap of each minibatch at four weights. It is sized for a GPU.
data: {name: fashion_mnist, test: 5000, validation: 5000}
model: {name: cnn, args: {channels: [32, 64], width: 128}}
prior: jensen_gap
inference:
  name: map
  optimizer: {name: adamw, weight_decay: 0.01}
  schedule: {name: warmup_cosine, warmup_steps: 200}
  learning_rate: 0.003
  batch_size: 128
  epochs: 30
  patience: 5
grid:
  prior.strength: [0, 0.3, 1, 3]
  seed: 0..7
run: {x64: false, matmul_precision: default}
