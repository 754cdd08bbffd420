description: >-
  Logistic regression on the breast-cancer data that comes with scikit-learn. Each prior's strength is chosen by
  cross-validation. The Jensen-gap prior reads a labelled pool, so it is compared with L2 trained on that pool too.
data: {name: breast_cancer, n: 25, test: 200, pool: 200}
prior: {reference: pool, base_scale: 3}
arms:
  L2: {prior: l2, select.strength: [0.1, 0.3, 1, 3, 10]}
  no prior: {prior: none}
  Jensen gap: {prior: jensen_gap, select.strength: [0.3, 1, 3, 10]}
  L2 on the same labels: {prior: l2, select.strength: [0.1, 0.3, 1, 3, 10], data.train_on_pool: true}
grid:
  seed: 0..9
