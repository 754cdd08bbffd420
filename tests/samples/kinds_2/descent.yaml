task: learn
data: {name: clinics, test: 0.25}
learn: {method: auto, task_rows: 5}
run: {checkpoint_seconds: 0}
