"""Scaling in blocks gives the very bits that NumPy gives for the whole array, since every model depends on them."""

import numpy as np
import pytest

from fedwitness.fl_nodes.data.scaling import channel_mean_and_deviation, mean_and_deviation, scaled


@pytest.mark.parametrize("shape", [(70_000, 1), (70_000, 2), (1500, 100)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
@pytest.mark.parametrize("order", "CF")
def test_rows_are_scaled_as_numpy_scales_them(shape, dtype, order):
    rows = np.random.default_rng(0).normal(50, 900, shape).astype(dtype, order=order)
    mean, deviation = mean_and_deviation(rows)
    assert mean.tolist() == rows.mean(axis=0, dtype=np.float64).tolist()
    assert deviation.tolist() == rows.std(axis=0, dtype=np.float64).tolist()
    assert np.array_equal(scaled(rows, mean, deviation), ((rows - mean) / deviation).astype(np.float32))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 2, 1, 0)])
def test_channels_are_measured_as_numpy_measures_them(dtype, axes):
    shape = np.array([300, 3, 11, 11])[np.argsort(axes)]
    images = np.random.default_rng(0).uniform(0, 255, shape).astype(dtype).transpose(axes)
    pixels = images.astype(np.float64)
    mean, square = (values.mean(axis=(2, 3)).sum(axis=0) / 300 for values in (pixels, pixels**2))
    assert np.array_equal(channel_mean_and_deviation(images), [mean, np.sqrt(square - mean**2)])
