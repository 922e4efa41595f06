# The runs of docs/filters.md: five aggregators and the plain mean, against attackers among 11 clients.
rounds: 10
report: false
data: {name: fashion-mnist, samples_per_client: 600, partition: {name: dirichlet, alpha: 1.0}}
clients: {count: 11}
sweep:
  attacks:
    - []
    - [{name: ipm, clients: 2}]
    - [{name: sign-flip, factor: 2.5, clients: 2}]
    - [{name: backdoor, clients: 2}]
    - [{name: backdoor, rate: 0.9, clients: 2}]
    - [{name: backdoor, rate: 0.2, clients: 4}]
  server.aggregator: [fedavg, {name: dnc, faulty: 2}, signguard, lasa, robust-lr, {name: deepsight, samples: 1000}]
