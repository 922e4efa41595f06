address: server:7001
gateway: gateway:7000
folder: state
data: mnist-sample
rounds: 5
clients: {count: 2}
