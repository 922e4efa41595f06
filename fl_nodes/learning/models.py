"""The built-in models. They import torch when built, so that checking a scenario stays quick."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from .engine import UnfitModel

if TYPE_CHECKING:
    from torch.nn import Module

Shape = tuple[int, ...]


def mlp(input_shape: Shape, classes: int, vocabulary: Sequence[str] = ()) -> "Module":
    """One hidden layer of 128 units: 784-128-10 on MNIST."""
    from torch import nn

    if vocabulary:
        raise UnfitModel("it takes images or features, and this data is text. Use text-cnn or lstm")
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), 128), nn.ReLU(), nn.Linear(128, classes))


def cnn(input_shape: Shape, classes: int) -> "Module":
    """Two padded 3x3 convolutions (16 and 32 channels), each with ReLU and 2x2 pooling, then 64 units."""
    return _two_convolutions(input_shape, classes, size=3, units=64)


def fado_cnn(input_shape: Shape, classes: int) -> "Module":
    """As cnn, with 5x5 convolutions and 512 units: FADO's mnist_conv_torch."""
    return _two_convolutions(input_shape, classes, size=5, units=512)


def resnet(input_shape: Shape, classes: int) -> "Module":
    """ResNet-8: three residual blocks of 16, 32 and 64 channels, with BatchNorm.

    Source: He et al., "Deep Residual Learning for Image Recognition", 2016.
    """
    from torch import nn

    from .layers import MeanOverImage, Residual, channels_last, convolution

    stem = convolution(_image(input_shape)[0], 16), nn.BatchNorm2d(16), nn.ReLU()
    blocks = Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)
    return channels_last(nn.Sequential(*stem, *blocks, MeanOverImage(), nn.Linear(64, classes)))


def densenet(input_shape: Shape, classes: int) -> "Module":
    """Three dense blocks of two layers that each add 12 channels, with BatchNorm.

    Source: Huang et al., "Densely Connected Convolutional Networks", 2017.
    """
    from torch import nn

    from .layers import Dense, MeanOverImage, channels_last, convolution

    model = nn.Sequential(convolution(_image(input_shape)[0], 16))
    for width in 16, 40, 64:
        out = width + 24
        model += nn.Sequential(Dense(width, 12), Dense(width + 12, 12), nn.BatchNorm2d(out), nn.ReLU())
        ending = (
            (convolution(out, out, 1), nn.AvgPool2d(2)) if width < 64 else (MeanOverImage(), nn.Linear(out, classes))
        )
        model += nn.Sequential(*ending)
    return channels_last(model)


def text_cnn(vocabulary: Sequence[str], classes: int) -> "Module":
    """A learned embedding of 32, 128 filters over three words, and their maximum over the text.

    Source: Kim, "Convolutional Neural Networks for Sentence Classification", 2014.
    """
    from torch import nn

    from .layers import ChannelsFirst, MaxOverText

    filters = ChannelsFirst(), nn.Conv1d(32, 128, 3, padding=1), MaxOverText(), nn.ReLU()
    return nn.Sequential(nn.Embedding(_words(vocabulary), 32, padding_idx=0), *filters, nn.Linear(128, classes))


def lstm(vocabulary: Sequence[str], classes: int) -> "Module":
    """A learned embedding of 32 and one LSTM of 128, read at the last token."""
    from torch import nn

    from .layers import LastState

    memory = LastState(32, 128, batch_first=True)
    return nn.Sequential(nn.Embedding(_words(vocabulary), 32, padding_idx=0), memory, nn.Linear(128, classes))


def lstm_lm(vocabulary: Sequence[str], classes: int) -> "Module":
    """A language model for next-token: a learned embedding of 32 and one LSTM of 128, read at every token."""
    from torch import nn

    from .layers import EveryState

    memory = EveryState(32, 128, batch_first=True)
    return nn.Sequential(nn.Embedding(_words(vocabulary), 32), memory, nn.Linear(128, classes))


def nlafl_emnist(input_shape: Shape, classes: int) -> "Module":
    """Convolutions of 32 and 64, one pooling, 128 units.

    Source: Severi et al., "Network-Level Adversaries in Federated Learning", 2022.
    """
    from torch import nn

    from .layers import Halve, as_keras_starts, channels_last

    channels, height, width = _image(input_shape)
    front = (
        nn.Conv2d(channels, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        Halve(),
        nn.ReLU(),
        nn.Flatten(),
    )
    hidden = nn.Linear(64 * ((height - 4) // 2) * ((width - 4) // 2), 128)
    return channels_last(as_keras_starts(nn.Sequential(*front, hidden, nn.ReLU(), nn.Linear(128, classes))))


def nlafl_fashion(input_shape: Shape, classes: int, dropout: Annotated[float, Field(ge=0, lt=1)] = 0.2) -> "Module":
    """Convolutions of 32 and 64, each pooled, dropout, 128 units. FADO's copy has no dropout.

    Source: Severi et al., "Network-Level Adversaries in Federated Learning", 2022.
    """
    from torch import nn

    from .layers import Halve, TrimmedConv2d, as_keras_starts, channels_last

    channels, *sides = _image(input_shape)
    pooled = [((side - 2) // 2 - 2) // 2 for side in sides]
    front = (
        TrimmedConv2d(channels, 32, 3, used=[4 * side + 6 for side in pooled]),
        Halve(),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        Halve(),
        nn.ReLU(),
    )
    hidden = nn.Linear(64 * math.prod(pooled), 128)
    back = nn.Dropout(dropout), nn.Flatten(), hidden, nn.ReLU(), nn.Linear(128, classes)
    return channels_last(as_keras_starts(nn.Sequential(*front, *back)))


def nlafl_dbpedia(vocabulary: Sequence[str], classes: int, glove: str | None = None) -> "Module":
    """An embedding of 100, two convolutions of 128 over 7 words, 128 units.

    With `glove`, the absolute path of glove.6B.100d.txt, the embedding is that and is frozen, as in the paper.
    Without, it is learned.

    Source: Severi et al., "Network-Level Adversaries in Federated Learning", 2022.
    """
    import torch
    from torch import nn

    from .layers import ChannelsFirst, MaxOverText, as_keras_starts

    embedding = nn.Embedding(_words(vocabulary), 100, padding_idx=0)
    if glove:
        places = {word: place for place, word in enumerate(vocabulary)}
        vectors = embedding.weight.requires_grad_(False).zero_()
        with open(glove, encoding="utf-8") as file:
            for word, _, numbers in (line.partition(" ") for line in file):
                if word in places:
                    vectors[places[word]] = torch.tensor([float(number) for number in numbers.split()])
    filters = nn.Conv1d(100, 128, 7, 3), nn.ReLU(), nn.Conv1d(128, 128, 7, 3), MaxOverText(), nn.ReLU()
    head = nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, classes)
    return as_keras_starts(nn.Sequential(embedding, ChannelsFirst(), *filters, *head))


def _two_convolutions(input_shape: Shape, classes: int, size: int, units: int) -> "Module":
    from torch import nn

    from .layers import Halve, channels_last

    channels, height, width = _image(input_shape)
    # Pooling before ReLU gives the same values for a quarter of the ReLU's work.
    first = nn.Conv2d(channels, 16, size, padding=size // 2), Halve(), nn.ReLU()
    second = nn.Conv2d(16, 32, size, padding=size // 2), Halve(), nn.ReLU()
    head = nn.Linear(32 * (height // 4) * (width // 4), units), nn.ReLU(), nn.Linear(units, classes)
    return channels_last(nn.Sequential(*first, *second, nn.Flatten(), *head))


def _image(input_shape: Shape) -> Shape:
    if len(input_shape) != 3:
        raise UnfitModel(f"it takes images, and this data has the shape {input_shape}")
    return input_shape


def _words(vocabulary: Sequence[str]) -> int:
    if not vocabulary:
        raise UnfitModel("it takes text, and this data has no vocabulary")
    return len(vocabulary)


MODELS = {
    model.__name__.replace("_", "-"): model
    for model in (
        mlp,
        cnn,
        resnet,
        densenet,
        text_cnn,
        lstm,
        lstm_lm,
        nlafl_emnist,
        nlafl_fashion,
        nlafl_dbpedia,
        fado_cnn,
    )
}
