description: >-
  Five priors on two simulators. Information (π_I) lowers −E[LM], the Jensen-gap tilt (π_J) lowers R, π₁ does both,
  and the learned prior descends the bound itself. All terms are divided by λn.
task: bounds
repeats: 32
lam: 0.3
data: {n: 20}
prior: {reference: simulator, base_scale: 0.35}
learn: {tilt_weight: 1, validation: 0, num_steps: 500}
annealing: {num_runs: 8, num_particles: 32, num_moves: 2}
run: {x64: false}
arms:
  π₀: {}
  π_I: {prior.base: informative}
  π_J: {prior: jensen_gap}
  π₁: {prior: {name: jensen_gap, base: informative}}
  learned: {prior: {name: jensen_gap, base: learned}}
grid:
  - data: [linear_simulator]
    model: [{name: linear, args: {noise_scale: 1, intercept: false}}]
    seed: 0..2
  - data: [{name: logistic_simulator, args: {support: 64}}]
    model: [{name: logistic, args: {intercept: false}}]
    seed: 0..2
plot: {y: [neg_log_marginal, overfitting_term, expectation_bound, true_loss]}
