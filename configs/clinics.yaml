description: >-
  A prior learned from 60 simulated clinics, each with its own dose-response curve, and scored on 20 new clinics that
  get 5 patients each. The linear prior is a mixed model. The baselines ignore the old clinics, or the new rows.
task: learn
data: {name: clinics, test: 0.25}
learn: {method: auto, task_rows: 5}
arms:
  linear: {}
  flexible: {learn.flexible: true}
grid:
  seed: 0..1
plot: {y: [test_loss, test_no_pooling_loss, test_complete_pooling_loss]}
