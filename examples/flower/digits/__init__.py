"""A small convolutional network on MNIST digits, as a Flower app."""
