description: >-
  Sixty simulated clinics each have their own dose-response curve. What do they tell us about a new clinic that has
  seen only five patients?
task: learn
data: {name: clinics, test: 0.25}
learn: {method: auto, task_rows: 5, flexible: true, warp: false}
