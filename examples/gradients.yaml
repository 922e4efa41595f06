# The regime of the papers on min-sum and alie: each update is one gradient step. 3 clients of 15 attack.
rounds: 40
model: cnn
report: false
clients: {count: 15, steps: 1, batch_size: 32, learning_rate: 0.1}
server: {aggregator: {name: krum, faulty: 3, keep: 7}, evaluate_every: 40}
sweep:
  attacks:
    - []
    - [{name: min-sum, clients: 3}]
    - [{name: min-sum, clients: 3, against: std}]
    - [{name: alie, clients: 3, z: -1}]
    - [{name: alie, clients: 3, z: 1}]
  seed: [0, 1, 2]
