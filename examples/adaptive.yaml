# Fixed and adaptive attacks by 3 clients of 11, against two robust rules.
rounds: 8
data: {partition: {name: dirichlet, alpha: 0.5}}
clients: {count: 11}
sweep:
  server.aggregator: [median, {name: krum, faulty: 3}]
  attacks:
    - []
    - [{name: alie, clients: 3}]
    - [{name: alie, clients: 3, z: best}]
    - [{name: ipm, clients: 3}]
    - [{name: ipm, clients: 3, epsilon: best}]
    - [{name: min-sum, clients: 3}]
    - [{name: mimic, clients: 3}]
    - [{name: evasive-poison, clients: 3}]
