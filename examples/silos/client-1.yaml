name: client-1
address: client-1:7002
gateway: gateway:7000
folder: state
mailbox: mailbox
data: mnist-sample
share: {number: 1, of: 2}
