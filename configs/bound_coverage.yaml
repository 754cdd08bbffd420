description: >-
  How often bounds fail over 1,000 simulated data sets whose true risk is known. At δ = 0.05, a certificate or a
  bound may fail on 5% of them. The last arm is invalid on purpose: its prior is fitted to the certified rows.
repeats: 1000
delta: 0.05
data: {name: logistic_simulator, n: 60}
certify: {num_steps: 50, learning_rate: 0.1, base_scale: 1, num_draws: 2000}
annealing: {num_runs: 4, num_particles: 16, num_moves: 1}
run: {x64: false}
arms:
  error certificate:
    {task: certify, data.args: {num_features: 3, signal: 4, support: 256}}
  log-loss certificate:
    {task: certify, certify: {loss: log_loss, floor: 0.05}, data.args: {num_features: 3, signal: 4, support: 256}}
  "noise, 100 features":
    {task: certify, data.args: {num_features: 100, signal: 0, support: 256}}
  Jensen-gap bound:
    task: bounds
    lam: 0.3
    prior: {name: jensen_gap, reference: simulator, base_scale: 1}
    data.args: {num_features: 2, support: 32}
  "noise, prior on the same rows":
    {task: certify, certify.reuse_rows: true, data.args: {num_features: 100, signal: 0, support: 256}}
plot: {y: [failure_rate]}
