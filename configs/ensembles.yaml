description: >-
  Ensembles of multilayer perceptrons on 1,000 Fashion-MNIST images. The test loss is the members' mean loss
  (gibbs_loss) minus their diversity.
data: {name: fashion_mnist, n: 1000, test: 5000}
model: {name: mlp, args: {width: 32, activation: gelu}}
prior: {base_scale: 1}
inference: {name: ensemble, optimizer: adam, learning_rate: 0.003, max_steps: 2000, batch_size: 100}
run: {x64: false, chunk_size: 1}
arms:
  independent: {inference.objective: bayes}
  PAC²: {inference.objective: pac2}
  tight PAC²: {inference.objective: pac2_tight}
grid:
  inference.num_members: [2, 4, 8]
  seed: 0..4
plot: {y: [test_loss, gibbs_loss, diversity]}
