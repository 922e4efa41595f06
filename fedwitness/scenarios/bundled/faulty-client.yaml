# From round 6, one client trains on reversed labels and triples its update. Find it with `fedwitness debug`.
rounds: 10
clients: {count: 5}
attacks:
  - {name: label-flip, clients: [client-3], from_round: 6}
  - {name: scale, clients: [client-3], from_round: 6, factor: 3}
