"""What a scenario becomes before any node starts: its data, shares, model and attacks."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from fedwitness.attacks.campaign import Campaign
from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal, parse
from fedwitness.fl_nodes.data.partitions import Share, share_out
from fedwitness.fl_nodes.data.samples import DataError, DataSet
from fedwitness.fl_nodes.data.sets import DATA_SETS
from fedwitness.fl_nodes.hooks import Report
from fedwitness.fl_nodes.learning.engine import Engine, UnfitModel
from fedwitness.fl_nodes.randomness import derive, generator, seed_libraries
from fedwitness.fl_nodes.weights import first_non_finite, size_limit
from fedwitness.network.consortium import SERVER, Consortium

from ..errors import BadSetting
from ..scenarios.plugins import ATTACK, MODEL, PARTITION, split_file_reference
from ..scenarios.schema import Scenario


@dataclass(frozen=True)
class Experiment:
    scenario: Scenario
    data: DataSet
    shares: dict[str, Share]
    engine: Engine
    model: records.ModelSpec
    campaigns: list[Campaign]

    def task(self, task_id: str, consortium: Consortium) -> records.Task:
        scenario, server = self.scenario, self.scenario.server
        return records.Task(
            task_id=task_id,
            node_id=SERVER,
            public_key=consortium.server.identity.public_key,
            members=[
                records.Member(node_id=node_id, public_key=signer.identity.public_key)
                for node_id, signer in consortium.clients.items()
            ],
            model=self.model,
            cohort_rule=records.CohortRule(
                name="uniform",
                size=scenario.cohort_size,
                seed=derive(scenario.seed, 0, SERVER, "cohort").hex(),
            ),
            aggregator=records.Rule(name=server.aggregator.name, parameters=server.aggregator.parameters),
            server_learning_rate=server.learning_rate,
            defenses=[],
            min_clients=server.min_clients,
            min_samples=server.min_samples,
            max_samples=len(self.data.train),
            max_model_size=size_limit(self.model.tensors),
            rounds=scenario.rounds,
            stop_at_accuracy=scenario.stop_at_accuracy,
            keep_models="all",
            parent=None,
        )


def prepare(scenario: Scenario, report: Report) -> Experiment:
    """Raises `BadSetting` for whatever only the data or the model could reveal."""
    with ThreadPoolExecutor(1) as background:
        loading = background.submit(_load_data, scenario, report)
        engines = import_module("fedwitness.fl_nodes.learning.torch_engine")  # As slow as unpacking the data.
        data, shares = loading.result()
    build = MODEL.bind(scenario.model, input_shape=data.train.x.shape[1:], classes=data.classes)
    engine: Engine = engines.TorchEngine(build, data)
    return Experiment(
        scenario, data, shares, engine, _initialize(engine, scenario, data), _campaigns(scenario)
    )


def _load_data(scenario: Scenario, report: Report) -> tuple[DataSet, dict[str, Share]]:
    def progress(file: str, done: int, total: int | None) -> None:
        report("download", file=file, done=done, total=total)

    settings = scenario.data
    try:
        data = DATA_SETS[settings.name].load(Path(settings.path) if settings.path else None, progress)
        rng = generator(scenario.seed, 0, SERVER, "partition")
        partition = PARTITION.build(settings.partition)
        shares = share_out(data, partition, scenario.clients.count, settings.samples_per_client, rng)
    except DataError as error:
        raise BadSetting(error.key, str(error)) from None
    return data, dict(zip(scenario.client_ids, shares, strict=True))


def _initialize(engine: Engine, scenario: Scenario, data: DataSet) -> records.ModelSpec:
    name = scenario.model.name
    if reference := split_file_reference(name):
        name = (
            f"{Path(reference[0]).name}:{reference[1]}"  # The ledger is public; the user's folders are not.
        )
    try:
        tensors = engine.initialize(generator(scenario.seed, 0, SERVER, "model"))
        if broken := first_non_finite(engine.get_parameters()):
            raise UnfitModel(f"{broken!r} holds NaN or infinity. Register a mask with persistent=False")
        if size_limit(tensors) > records.MAX_MODEL_BYTES:
            raise UnfitModel(f"it is larger than {records.MAX_MODEL_BYTES} bytes")
        spec = {"name": name, "input_mean": [data.mean], "input_std": [data.std], "tensors": tensors}
        return parse(records.ModelSpec, spec)
    except (UnfitModel, Refusal) as error:
        raise BadSetting("model", f"{name}: {error}") from None
    except Exception as error:
        raise BadSetting("model", f"building {name} failed: {type(error).__name__}: {error}") from None


def _campaigns(scenario: Scenario) -> list[Campaign]:
    campaigns = []
    for index, entry in enumerate(scenario.attacks):
        seed_libraries(generator(scenario.seed, 0, SERVER, f"attack/{index}"))
        campaigns.append(
            Campaign(
                index=index,
                name=entry.name,
                attack=ATTACK.build(entry),
                clients=tuple(scenario.named_clients(entry.clients)),
                from_round=entry.from_round,
                to_round=entry.to_round or scenario.rounds,
                direction=entry.direction or "upload",
                seed=scenario.seed,
                extra=scenario.extra,
            )
        )
    return campaigns
