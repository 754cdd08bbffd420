data: {name: iris, n: 30}
draws: 20
arms:
  map: {inference: {name: map, optimizer: adam, max_steps: 400}}
  nuts: {inference: {name: nuts, num_chains: 1, num_warmup: 50, num_samples: 200}}
  learn: {task: learn, data.test: 0, learn: {tilt_weight: 0, num_steps: 100, num_tasks: 4, task_rows: 10, validation: 0}}
run: {checkpoint_seconds: 0}
