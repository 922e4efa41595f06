"""The built-in data sets by name."""

from . import leaf
from .arrays import Npz
from .cifar import Cifar10
from .dbpedia import Dbpedia
from .image_folder import ImageFolder
from .mnist import Emnist, FashionMnist, Mnist, MnistSample
from .plain_text import Text
from .table import Csv

DATA_SETS = {
    "mnist-sample": MnistSample,
    "mnist": Mnist,
    "fashion-mnist": FashionMnist,
    "emnist": Emnist,
    "cifar10": Cifar10,
    "dbpedia": Dbpedia,
    "femnist": leaf.Femnist,
    "shakespeare": leaf.Shakespeare,
    "sent140": leaf.Sent140,
    "celeba": leaf.Celeba,
    "synthetic": leaf.Synthetic,
    "reddit": leaf.Reddit,
    "npz": Npz,
    "csv": Csv,
    "text": Text,
    "image-folder": ImageFolder,
}
