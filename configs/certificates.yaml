description: >-
  Certified error of logistic regression on a random 80% of Mushroom and of Adult, at δ = 0.05. To compare the
  shapes of the prior, run it again with certify.shape=cov_yx and certify.shape=jensen_gap.
task: certify
data: {test: 0.2}
run: {x64: false}
grid:
  data: [mushroom, adult]
  seed: 10..19
plot: {y: [risk_bound, holdout_bound, test_error]}
