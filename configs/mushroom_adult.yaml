description: >-
  Logistic regression on Mushroom and Adult. Cov(yx), variance and Jensen gap read a labelled pool of 2,000 rows;
  "L2 on the same labels" trains on that pool. Strengths are chosen by cross-validation on the training rows.
data: {test: 2000, pool: 2000}
prior: {reference: pool, base_scale: 10}
select: {folds: 4}
run: {x64: false}
arms:
  L2: {prior: l2, select.strength: [0.1, 0.3, 1, 3, 10]}
  no prior: {prior: none}
  Cov(yx): {prior: cov_yx, select.strength: [0.001, 0.01, 0.1, 0.3, 1]}
  variance: {prior: variance, select.strength: [0.03, 0.3, 1, 10]}
  Jensen gap: {prior: jensen_gap, select.strength: [0.3, 1, 3, 10]}
  L2 on the same labels: {prior: l2, select.strength: [0.1, 1, 3, 10], data.train_on_pool: true}
grid:
  - {data: [mushroom, adult], inference: [map], data.n: [25, 50, 200, 1000], seed: 0..9}
  - data: [mushroom, adult]
    inference: [{name: nuts, num_chains: 2, num_warmup: 200, num_samples: 400}]
    data.n: [50]
    seed: 0..9
plot: {y: [test_loss], log_y: true}
