"""How a plot is laid out."""

import io

import numpy as np
from PIL import Image

from fedwitness.reporting.plots import Curve, Curves


def test_a_legend_of_long_labels_stays_inside_the_picture():
    curves = [Curve(f"server.aggregator=trimmed-mean, seed={n:03}", {1: n, 2: n}) for n in range(4)]
    pixels = np.asarray(Image.open(io.BytesIO(Curves("loss", "Loss", curves).render("png"))))
    assert (pixels[:, [0, -1]] == 255).all() and (pixels[[0, -1]] == 255).all()
