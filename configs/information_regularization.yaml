description: >-
  The trade-off behind the bound, along normal priors centred on zero, where the loss is constant. A wider prior
  reaches the truth, which lowers −LM, and overfits more, which raises R. All terms are divided by λn.
task: bounds
repeats: 32
lam: 0.5
data: {name: logistic_simulator, n: 40, args: {num_features: 2, signal: 2, support: 64}}
model: {name: logistic, args: {intercept: false}}
annealing: {num_runs: 8, num_particles: 32}
run: {x64: false}
grid:
  prior.base_scale: [0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]
  seed: 0..2
plot: {y: [neg_log_marginal, overfitting_term, expectation_bound, true_loss]}
