# As min-sum's authors run it on FEMNIST: single gradient steps, Adam on the server, and a push against the signs.
rounds: 60
report: false
data: {samples_per_client: 200, partition: {name: dirichlet, alpha: 0.5}}
clients: {count: 10, steps: 1, batch_size: 100, learning_rate: 1}
server: {optimizer: {name: adam, tau: 1.0e-8, beta2: 0.999}, learning_rate: 0.001, evaluate_every: 60}
sweep:
  server.aggregator: [median, {name: krum, faulty: 2, keep: 4}]
  attacks: [[], [{name: min-sum, clients: 2, against: sign}]]
  seed: [0, 1, 2]
