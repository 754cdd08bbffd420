description: >-
  A mixture of three diagonal Gaussians, as a density of the wine data's 13 measurements. Each strength is chosen by
  cross-validation. The pool has 50 more rows.
data: {name: wine, test: 60, pool: 50}
model: {name: gaussian_mixture, args: {num_components: 3}}
prior: {base_scale: 3}
select: {strength: [0.3, 1, 3, 10], folds: 4}
arms:
  L2: {prior: l2}
  Jensen gap of the training rows: {prior: jensen_gap}
  Jensen gap of the pool: {prior: {name: jensen_gap, reference: pool}}
  L2 on the same rows: {prior: l2, data.train_on_pool: true}
grid:
  data.n: [16, 32, 64]
  seed: 0..9
plot: {y: [test_loss]}
