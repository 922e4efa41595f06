# min-sum at its defaults against Multi-Krum, with one gradient step a round. Give data.path.
rounds: 300
model: cnn
report: false
keep_models: 1
data: {name: cifar10}
clients: {count: 10, steps: 1, batch_size: 64, learning_rate: 0.1}
server: {aggregator: {name: krum, faulty: 2, keep: 4}, evaluate_every: 20}
sweep:
  attacks:
    - []
    - [{name: min-sum, clients: 2}]
  seed: [0, 1, 2]
