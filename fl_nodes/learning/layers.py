"""The pieces of the built-in models that torch.nn lacks."""

import torch
from torch import nn


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        first = convolution(inputs, outputs, stride=stride), nn.BatchNorm2d(outputs), nn.ReLU()
        self.path = nn.Sequential(*first, convolution(outputs, outputs), nn.BatchNorm2d(outputs))
        projection = convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential(*projection) if stride > 1 or inputs != outputs else nn.Identity()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.path(inputs) + self.shortcut(inputs))


class Dense(nn.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.path = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), convolution(inputs, growth))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.cat([inputs, self.path(inputs)], dim=1)


class TrimmedConv2d(nn.Conv2d):
    """Skips the last rows and columns of its input, where a later pooling would discard all that they gave."""

    def __init__(self, inputs: int, outputs: int, size: int, used: list[int]) -> None:
        super().__init__(inputs, outputs, size)
        self._used = used

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return super().forward(inputs[..., : self._used[0], : self._used[1]])


class Halve(nn.MaxPool2d):
    """2x2 max pooling. Without gradients it does not note where each maximum lay, which is most of the work."""

    def __init__(self) -> None:
        super().__init__(2)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() or min(inputs.shape[-2:]) < 2:
            return super().forward(inputs)  # type: ignore[no-any-return]
        return halved(inputs)


def halved(images: torch.Tensor) -> torch.Tensor:
    """Take the maximum of each 2x2 block."""
    rows = torch.maximum(images[..., :-1:2, :], images[..., 1::2, :])
    return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class MeanOverImage(nn.Module):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs.mean(dim=(2, 3))


class MaxOverText(nn.Module):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs.amax(dim=2)


class ChannelsFirst(nn.Module):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs.transpose(1, 2)


class LastState(nn.LSTM):
    """An LSTM that returns only its output at the last place."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return super().forward(inputs)[0][:, -1]


class EveryState(nn.LSTM):
    """An LSTM that returns only its outputs, one for each place."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return super().forward(inputs)[0]


def channels_last(model: nn.Module) -> nn.Module:
    """Store the channels last, which is faster on a CPU. The engine cannot: a user's model may call `view`."""
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def as_keras_starts(model: nn.Module) -> nn.Module:
    """Initialise as Keras does: Glorot-uniform weights and zero biases."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model
