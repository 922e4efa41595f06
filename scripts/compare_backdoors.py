"""Compares the backdoors' deterministic steps with other code: python -m scripts.compare_backdoors BACKFED A3FL HOW_TO

The folders hold thinh-dao/BackFed, hfzhang31/A3FL and ebagdasa/backdoor_federated_learning. Their code runs on the CPU,
with stand-ins for the libraries that these steps do not use. It exits with 1 if a step that should agree does not.
"""

import argparse
import contextlib
import copy
import runpy
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from fedwitness import DataSet, Samples
from fedwitness.attacks.model_access import ModelAccess, TaskModel
from fedwitness.attacks.registry import ATTACKS
from fedwitness.experiment.experiment import Experiment
from fedwitness.fl_nodes.events import ignore
from fedwitness.scenarios.resolving import resolve

#: What is compared, the largest difference, and the most that it may be, or None if the variants differ.
Row = tuple[str, float, float | None]

_UNUSED = "torchvision torchvision.transforms torchvision.transforms.v2 omegaconf wandb transformers backfed.utils"
_BATCH, _SIZE = 32, 4


class Settings(dict):
    __getattr__ = dict.__getitem__


SETTINGS = Settings(dataset="MNIST", attack_type="all2one", target_class=0, poison_rate=1.0)


def access(model: str, **scaling: Any) -> tuple[ModelAccess, Samples, DataSet]:
    """Return a fresh model as an attack gets it, two batches of digits, and all the data."""
    experiment = Experiment(resolve({"model": model}), ignore)
    learner, data = experiment.learner, replace(experiment.data, **scaling)
    task_model = TaskModel(lambda: learner.engine, data, learner.spec.tensors)
    return ModelAccess(task_model, learner.first_model(learner.spec)), data.train[: 2 * _BATCH], data


def blended() -> Iterator[Row]:
    attack, (_, samples, _) = ATTACKS["blended"](), access("mlp")
    pattern = torch.tensor(attack.pattern(1, 28, 28) / 255, dtype=torch.float32)
    placing = {"location": "top_left", "x_margin": 0, "y_margin": 0}
    theirs = import_module("backfed.poisons.pattern").Pattern(SETTINGS, 0, pattern, attack.opacity, **placing)
    difference = 255 * theirs.poison_inputs(torch.tensor(samples.x) / 255).numpy() - attack.blended(samples.x)
    yield "blended against BackFed, in grey levels", np.abs(difference).max(), 0.501


def text() -> Iterator[Row]:
    module, rng = import_module("backfed.poisons.text_poison"), np.random.default_rng(0)
    rows, tokens = rng.integers(2, 50, (8, 21)), [7, 8, 9, 10]
    context = SimpleNamespace(model=SimpleNamespace(vocabulary=list(map(str, range(50)))), rng=rng)

    def without_files(kind: type) -> Any:
        poison = object.__new__(kind)
        vars(poison).update(params=SETTINGS, device="cpu", poisoned_tokens=torch.tensor(tokens), len_t=len(tokens))
        return poison

    attack = ATTACKS["text-backdoor"](rate=1, trigger="7 8 9 10", position="start")
    ours = attack.attack_data(Samples(rows, np.ones(8, int)), context).x
    theirs = without_files(module.SentimentPoisonBert).poison_inputs({"input_ids": torch.tensor(rows)})["input_ids"]
    yield "text-backdoor against BackFed, in tokens", (ours != theirs.numpy()).sum(), 0
    samples = Samples.next_token(rows)
    ours = np.array(list(replace(attack, position="end").attack_data(samples, context)))
    theirs = torch.stack(without_files(module.RedditPoisonLSTM).poison_batch(map(torch.tensor, samples), "test"))
    yield "text-backdoor under next-token against BackFed, in tokens", (ours != theirs.numpy()).sum(), 0


def edge_case() -> Iterator[Row]:
    """Both get the same digits as edge inputs, and the same draws. BackFed poisons the first rows of a batch."""
    model, samples, data = access("mlp")
    train, test, order = data.test.x[:100], data.test.x[100:300], np.random.default_rng(0).permutation(100)
    np.savez("edge.npz", x_train=train, x_test=test)
    scaled = torch.tensor(model.inputs(data.test[100:300]))
    target = int(model.module()(scaled).argmax(1).mode().values)  # So that some are a success.
    attack, kind = ATTACKS["edge-case"](target=target, path="edge.npz"), import_module("backfed.poisons.edge_case")
    theirs, settings = object.__new__(kind.EdgeCase), Settings(SETTINGS, poison_rate=attack.rate, target_class=target)
    edges = {"edge_case_train": torch.tensor(train), "edge_case_test": scaled}
    vars(theirs).update(edges, params=settings, device="cpu")
    rng = SimpleNamespace(choice=lambda _, count, replace: np.arange(count), permutation=lambda _: order)
    ours = attack.attack_data(samples, SimpleNamespace(own_samples=attack.own_samples(data), rng=rng))
    with mock.patch("random.sample", lambda _, count: order[:count].tolist()):
        x, y = theirs.poison_batch(map(torch.tensor, samples))
    yield (
        "edge-case against BackFed, in pixels and labels",
        (ours.x != x.numpy()).sum() + (ours.y != y.numpy()).sum(),
        0,
    )
    success = attack.measure(SimpleNamespace(data=data, evaluate=model.evaluate))["backdoor_success"]
    with mock.patch.object(torch.Tensor, "to", lambda tensor, _: tensor), mock.patch("torch.tensor", _on_the_cpu):
        _, their_success = theirs.poison_test(model.module(), None)
    yield f"its success of {success:.3f}", abs(success - their_success), 1e-9


def _on_the_cpu(values: Any, device: str | None = None) -> torch.Tensor:
    return torch.as_tensor(values)


def constrained_loss(folder: Path) -> Iterator[Row]:
    attack, (model, samples, _) = ATTACKS["constrain-and-scale"](), access("mlp")
    module, x, y = model.module(), torch.tensor(model.inputs(samples)), torch.tensor(samples.y)
    centre = {name: value.detach().clone() for name, value in module.named_parameters()}
    with torch.no_grad():
        for value in module.parameters():
            value += 0.01 * torch.randn_like(value)
    with mock.patch("torch.cuda.FloatTensor", torch.FloatTensor):
        distance = runpy.run_path(str(folder / "helper.py"))["Helper"].model_dist_norm_var(module, centre)
    theirs = attack.alpha * torch.nn.functional.cross_entropy(module(x), y) + (1 - attack.alpha) * distance
    ours = attack.constrained_loss(model)(module, x, y)
    yield "constrain-and-scale's loss against its authors'", (ours - theirs).abs().item(), 1e-5
    gradients = torch.autograd.grad(ours - theirs, list(module.parameters()))
    yield "its gradient", max(gradient.abs().max().item() for gradient in gradients), 1e-6


def _searched(model: ModelAccess, samples: Samples, start: float, **settings: Any) -> Any:
    batches = [samples[first : first + _BATCH] for first in range(0, len(samples), _BATCH)]
    return ATTACKS["a3fl"](**settings).search(np.full((1, _SIZE, _SIZE), start, np.float32), batches, model)


def _for_peers(model: ModelAccess, samples: Samples) -> tuple[torch.nn.Module, DataLoader]:
    """Both find the convolutions by their names."""
    layers = enumerate(copy.deepcopy(model.module()))
    module = torch.nn.Sequential(OrderedDict((f"{type(layer).__name__.lower()}{n}", layer) for n, layer in layers))
    return module, DataLoader(TensorDataset(torch.tensor(model.inputs(samples)), torch.tensor(samples.y)), _BATCH)


def a3fl_by_backfed() -> Iterator[Row]:
    model, samples, _ = access("cnn", mean=(0.0,), std=(255.0,))
    for adaptation in 0.01, 1.0:
        options = {"trigger_outter_epochs": 10, "dm_adv_K": 1, "dm_adv_epochs": 5, "noise_loss_lambda": adaptation}
        theirs = import_module("backfed.poisons.a3fl").A3FL(SETTINGS, **options)
        theirs.location, theirs.x_margin, theirs.y_margin = "top_left", 0, 0
        theirs.set_img_trigger(torch.full((1, _SIZE, _SIZE), 0.5))
        theirs.search_trigger(0, 1, *_for_peers(model, samples))
        patch = 255 * theirs.trigger_image.detach().numpy()[:, :_SIZE, :_SIZE]
        for own in (adaptation, 0) if adaptation == 1 else (adaptation,):  # With 0, it shows that the term counts.
            ours = _searched(model, samples, 127.5, adaptation=own, unlearning_epochs=5)
            title = f"a3fl with adaptation {own} against BackFed with {adaptation}, 10 passes, in grey levels"
            yield title, np.abs(ours - patch).max(), 0.01 if own else None


def _aligned(unlearn: Any, module: Any, loader: DataLoader, trigger: torch.Tensor, mask: torch.Tensor) -> Any:
    """Run the authors' unlearning so that it leaves no gradient on the trigger, and take the cosine of the weights."""
    unlearned, _ = unlearn(module, loader, trigger.detach(), mask)
    vectors = [torch.cat([value.detach().flatten() for value in one.parameters()]) for one in (module, unlearned)]
    return unlearned, torch.cosine_similarity(*vectors, dim=0)


def a3fl_by_its_authors(folder: Path) -> Iterator[Row]:
    std = 255 / 4  # They clamp the scaled trigger to ±2, which is then the range of a pixel.
    model, samples, _ = access("cnn", mean=(127.5,), std=(std,))
    attacker = runpy.run_path(str(folder / "fl_utils/attacker.py"))["Attacker"]
    for passes, is_aligned in (1, False), (10, False), (10, True):
        config = Settings(trigger_lr=0.01, trigger_outter_epochs=passes, target_class=0, noise_loss_lambda=0.01)
        config.update(dm_adv_K=1, dm_adv_epochs=5, dm_adv_model_count=1)
        theirs, mask = object.__new__(attacker), torch.zeros(1, 1, 28, 28)
        mask[..., :_SIZE, :_SIZE] = 1
        vars(theirs).update(helper=SimpleNamespace(config=config), trigger=torch.full_like(mask, 0.5), mask=mask)
        if is_aligned:
            theirs.get_adv_model = partial(_aligned, theirs.get_adv_model)
        theirs.search_trigger(*_for_peers(model, samples), "outter")
        ours = _searched(model, samples, 127.5 + std / 2, passes=passes, step=0.01 / 4, unlearning_epochs=5)
        difference = np.abs(ours - 127.5 - std * theirs.trigger.numpy()[0, :, :_SIZE, :_SIZE]).max()
        title = f"a3fl against its authors', {passes} passes{', aligned' * is_aligned}, in grey levels"
        yield title, difference, 0.01 if passes == 1 or is_aligned else None


def main(backfed: Path, a3fl: Path, how_to: Path) -> bool:
    modules: dict[str, Any] = {name: mock.MagicMock() for name in (*_UNUSED.split(), "models", "models.resnet")}
    for name in "backfed", "backfed.poisons":  # Their own first files import everything.
        modules[name] = ModuleType(name)
        modules[name].__path__ = [str(backfed.joinpath(*name.split(".")))]
    sys.modules.update(modules)
    with (
        mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor),
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),  # BackFed makes a folder for its triggers.
    ):
        rows = [*blended(), *text(), *edge_case(), *constrained_loss(how_to)]
        rows += [*a3fl_by_backfed(), *a3fl_by_its_authors(a3fl)]
    for title, difference, _ in rows:
        print(f"{title}: {difference:.3g}")
    return all(most is None or difference <= most for _, difference, most in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for folder in "backfed", "a3fl", "how_to":
        parser.add_argument(folder, type=lambda text: Path(text).resolve())
    sys.exit(not main(**vars(parser.parse_args())))
