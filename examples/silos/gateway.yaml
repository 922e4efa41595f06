address: gateway:7000
folder: state
mailbox: mailbox
