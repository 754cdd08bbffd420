description: >-
  Certified error of a multilayer perceptron on Fashion-MNIST, at δ = 0.05. The prior is fitted to 70% of 50,000
  training images, and the other 30% are certified.
task: certify
data: {name: fashion_mnist, test: 10000}
model: {name: mlp, args: {width: 128, activation: relu}}
certify: {prior_fraction: 0.7, base_scale: 0.3, scales: [0.003, 0.01], num_steps: 500, learning_rate: 0.003}
draws: 16
run: {x64: false}
grid:
  seed: 1..3
plot: {y: [risk_bound, holdout_bound, test_risk, test_error]}
