description: >-
  A mixture of three diagonal Gaussians, fitted to 32 rows as a density of the wine data's 13 measurements, under normal
  bases of several widths. The pool has 50 more rows. The tilt's strength was chosen on other seeds.
data: {name: wine, n: 32, test: 60, pool: 50}
model: {name: gaussian_mixture, args: {num_components: 3}}
arms:
  base alone: {prior: none}
  Jensen gap of the training rows: {prior: {name: jensen_gap, strength: 0.3}}
  Jensen gap of the pool: {prior: {name: jensen_gap, strength: 0.3, reference: pool}}
  base alone on the same rows: {data.train_on_pool: true}
grid:
  prior.base_scale: [0.15, 0.25, 0.5, 1.0, 2.0]
  seed: 0..19
plot: {y: [test_loss]}
