name: client-0
address: client-0:7002
gateway: gateway:7000
folder: state
mailbox: mailbox
data: mnist-sample
share: {number: 0, of: 2}
