import keras


def build(classes):
    layers = keras.layers
    front = keras.Input((28, 28, 1)), layers.Conv2D(8, 3, strides=2, activation="relu"), layers.Flatten()
    back = layers.BatchNormalization(momentum=0.5), layers.Dropout(0.2), layers.Dense(classes, activation="softmax")
    return keras.Sequential([*front, *back])
