description: >-
  Linear regression on 10 inputs with correlation 0.9. Zellner's prior reads the inputs of a pool of 200 rows. The
  Jensen gap reads their labels too, or only the training rows. Every strength is chosen by cross-validation.
data: {name: linear_simulator, args: {num_features: 10, correlation: 0.9}, pool: 200}
model: {name: linear, args: {noise_scale: 1, intercept: false}}
select: {strength: [0.1, 0.3, 1, 3, 10, 30]}
arms:
  ridge: {prior: l2}
  Zellner: {prior: {name: g_prior, reference: unlabelled}}
  Jensen gap of the training rows: {prior: jensen_gap}
  Jensen gap of the pool: {prior: {name: jensen_gap, reference: pool}}
  ridge on the same labels: {prior: l2, data.train_on_pool: true}
grid:
  data.n: [20, 50, 200]
  seed: 0..19
plot: {y: [test_loss]}
