# NLAFL's set-up on Fashion-MNIST, under its targeted drop. It takes about 15 minutes of one core.
rounds: 304
data:
  name: fashion-mnist
  standardise: false
  samples_per_client: 400
  partition: {name: target-class, target: 0, holders: 15, share: 0.6}
model: nlafl-fashion
clients: {count: 60, per_round: 10, epochs: 2, batch_size: 32, learning_rate: 0.1}
server: {weighting: equal, learning_rate: 0.25, fetch_timeout: 3, evaluate_every: 50}
attacks:
  - {name: nlafl, target: 0, count: 5}
metrics:
  - {name: target-accuracy, target: 0, half: true}
