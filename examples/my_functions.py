"""An attack as plain functions, in the form of FADO's paper."""


def attack_data(dataset):
    x, y = dataset
    return x, 9 - y


def attack_after_training(model_updates):
    return {name: 3 * delta for name, delta in model_updates.items()}
