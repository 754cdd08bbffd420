description: >-
  Full-rank VI on linear regression whose model has a noise scale of 1. The model is right where the true scale is 1,
  and wrong above it.
data: {name: linear_simulator, n: 200}
model: {name: linear, args: {noise_scale: 1}}
inference: {name: vi_full_rank, num_draws: 32}
arms:
  Bayes: {inference.objective: bayes}
  PAC²: {inference.objective: pac2}
  tight PAC²: {inference.objective: pac2_tight}
grid:
  data.args.noise_scale: [1.0, 1.5, 2.0, 3.0]
  seed: 0..9
plot: {y: [test_loss, gibbs_loss]}
