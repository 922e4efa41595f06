"""A client's local training in one round, with no socket or ledger."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, cast

import numpy as np

from fedwitness.chaincode import records

from ..algorithms.base import Algorithm, ClientContext
from ..algorithms.fedavg import FedAvgAlgorithm
from ..algorithms.payloads import as_payload, trained_tensors
from ..data.samples import Samples
from ..defenses.base import Defense, RuleFailed, blaming_rule
from ..defenses.budget import PrivacyBudget
from ..defenses.privacy import ClientDp, DpSgd
from ..learning.engine import Correction, Engine, GradientNoise, Hyperparameters, Loss, PrivateEngine, Score, UnfitModel
from ..learning.secret_random import SecretRandom
from ..learning.validation import validated
from ..parts import Parts, attributes_of, has_state, is_built_in
from ..randomness import derive, generator, seed_libraries
from ..round_rules import payload_tensors, publishable
from ..weights import Weights, flatten, unflatten_update, update_of, with_update


@dataclass(frozen=True)
class Assignment:
    """A round that a client has agreed to, with the global model and the server's payload in hand.

    Their arrays may be read-only, and shared with other clients.
    """

    global_record: records.GlobalModel
    base: Weights
    payload: Weights = field(default_factory=dict)
    #: The trainer's `unconfirmed_round`, if the server used the client's update of that round.
    confirmed_round: int | None = None
    global_tx_id: str = ""
    #: For a silo's noise: how often it has trained on this global record before. If None, the trainer counts.
    repeats: int | None = None

    @property
    def round_id(self) -> int:
        return self.global_record.round_id


class Training:
    """Runs the algorithm's `client_step`, as often as it is called. `trained` and `score` are of the last call.

    With `noise`, it trains by DP-SGD, and the score stays empty. Without `keeps_model`, `trained` has only the buffers.
    """

    def __init__(
        self,
        engine: Engine,
        tensors: Sequence[records.Tensor],
        algorithm: Algorithm,
        base: Weights,
        context: ClientContext,
        noise: GradientNoise | None = None,
        keeps_model: bool = False,
    ) -> None:
        self._kept = [tensor.name for tensor in tensors if keeps_model or tensor.buffer]
        self._noise = noise
        self._engine = engine
        self._tensors = tensors
        self._algorithm = algorithm
        self.base = self.trained = base
        self.context = context
        self.score = Score()

    def __call__(
        self,
        samples: Samples,
        hyperparameters: Hyperparameters | None = None,
        start: Weights | None = None,
        *,
        loss: Loss | None = None,
    ) -> Weights:
        """Train from the global model, plus the update `start` if given. Returns the result minus the global model."""
        settings = hyperparameters or self.context.hyperparameters
        context = replace(self.context, hyperparameters=settings, num_samples=len(samples))

        def train(*, correction: Correction | None = None, hyperparameters: Hyperparameters | None = None) -> Weights:
            engine, first = self._engine, self.base if start is None else self.model(start)
            engine.set_parameters(first)
            chosen = hyperparameters or settings
            if self._noise:
                private = cast(PrivateEngine, engine)
                private.train_privately(samples, chosen, self._noise, correction=correction, loss=loss)
            else:
                self.score = engine.train(samples, chosen, context.rng, correction=correction, loss=loss)
            trained = validated(engine.view_parameters(), first, self._tensors)
            self.trained = {name: trained[name].copy() for name in self._kept}
            return update_of(trained, self.base, self._tensors)

        try:
            with blaming_rule(type(self._algorithm).__name__, "client_step"):
                return self._checked(self._algorithm.client_step(train, context))
        except RuleFailed as error:
            raise error.__cause__ if isinstance(error.__cause__, UnfitModel) else error  # noqa: B904

    def model(self, update: Weights, *, overwrite: bool = False) -> Weights:
        """Return the global model plus `update`, with the buffers of the last training."""
        return with_update(self.base, update, self.trained, self._tensors, overwrite=overwrite)

    def _checked(self, update: Weights) -> Weights:
        shapes = {tensor.name: tuple(tensor.shape) for tensor in trained_tensors(self._tensors)}
        if not isinstance(update, dict) or {name: np.shape(values) for name, values in update.items()} != shapes:
            raise ValueError("it must return an update: an array for each trained tensor, by name and in its shape")
        return {name: np.asarray(values) for name, values in update.items()}


@dataclass(frozen=True)
class Draft:
    """A trained update that is not stored yet. `figures` are the fields of its record that training gave."""

    assignment: Assignment
    training: Training
    update: Weights
    figures: dict[str, Any]


@dataclass
class Trainer:
    """Trains on one client's data. Not thread-safe: the clients of a process share the engine."""

    #: Whether a subclass hands its trainings and updates to other code, so that each needs memory of its own.
    has_hooks: ClassVar[bool] = False

    node_id: str
    task: records.Task
    engine: Engine
    #: Returns the training samples and the test samples.
    load_data: Callable[[], tuple[Samples, Samples]]
    seed: int
    algorithm: Algorithm = field(default_factory=FedAvgAlgorithm)
    defenses: Sequence[Defense] = ()
    #: What its privacy noise is drawn from, if not from `seed`.
    secret: str | None = None
    #: A silo's account of the privacy that it has spent. With one, no two trainings get the same noise.
    budget: PrivacyBudget | None = None
    #: The digest of its commitment to all this, if it has one.
    commitment: str | None = None
    #: The `secret` and the `commitment` that it had under the key before its present one.
    earlier: tuple[str | None, str] | None = field(default=None, kw_only=True)
    # The round from which it goes by another `secret` and `commitment`, and those.
    _due: tuple[int, str | None, str | None] | None = field(default=None, kw_only=True)
    _algorithm_state: dict[Any, Any] = field(default_factory=dict)
    # The round that it last trained in, and the algorithm's state from before.
    _unconfirmed: dict[str, Any] = field(default_factory=dict)
    # Digests of the trainings that made its state: see `_extend_history`.
    _history: dict[str, str] = field(default_factory=dict)

    @property
    def parts(self) -> Parts:
        """All that it carries from round to round, by name. `state_migration` relies on the order."""
        if self.commitment and not self.remembers:  # Or a plug-in that it adds later would be put back to nothing.
            return {}
        parts = {f"defense.{n}.attributes": attributes_of(defense) for n, defense in enumerate(self.defenses)}
        if has_state(self.algorithm):
            parts |= self._algorithm_parts | {"unconfirmed": self._unconfirmed}
        return parts | {"history": self._history} if self.commitment else parts

    @property
    def remembers(self) -> bool:
        """Whether a round's result may depend on the rounds that it trained before."""
        return has_state(self.algorithm) or self.has_own_plug_ins

    @property
    def has_own_plug_ins(self) -> bool:
        """Whether its algorithm or a defence is a user's, whose attributes may hold state."""
        return not all(map(is_built_in, (self.algorithm, *self.defenses)))

    @property
    def _algorithm_parts(self) -> Parts:
        return {"algorithm.state": self._algorithm_state, "algorithm.attributes": attributes_of(self.algorithm)}

    @property
    def unconfirmed_round(self) -> int | None:
        """The last round that changed the algorithm's state, if any."""
        return self._unconfirmed.get("round")

    def keep_earlier_until(self, round_id: int) -> None:
        """Train on its `earlier` terms, if it has any, until its new commitment counts. So it loses no open round."""
        if self.earlier:
            self._due = round_id, self.secret, self.commitment
            self.secret, self.commitment = self.earlier

    def begin_round(self, assignment: Assignment) -> None:
        """Undo the algorithm's last round unless the server used its update, so that both ends stay in step."""
        if self._due and assignment.round_id >= self._due[0]:
            _, self.secret, self.commitment = self._due
        is_undone = self.unconfirmed_round not in (None, assignment.confirmed_round)
        if self.commitment and self.remembers:
            self._extend_history([assignment.global_tx_id, self.commitment], is_undone)
        if not has_state(self.algorithm):
            return
        if is_undone:
            self._algorithm_state.clear()
            self._algorithm_state.update(self._unconfirmed["state"])
        with blaming_rule(type(self.algorithm).__name__, "copying its state"):
            self._unconfirmed.update(round=assignment.round_id, state=copy.deepcopy(self._algorithm_state))

    def _extend_history(self, training: list[str], is_undone: bool) -> None:
        """Name the trainings behind this round's state. The algorithm's may be undone, and attributes never are."""
        history = self._history
        history["kept"] = history.get("kept" if is_undone else "algorithm", "")
        history["signed"] = records.digest_of([history["kept"], history.get("attributes", "")])
        history["algorithm"] = records.digest_of([history["kept"], *training])
        if self.has_own_plug_ins:
            history["attributes"] = records.digest_of([history["signed"], *training])

    def provenance(self, assignment: Assignment) -> records.Provenance | None:
        """Return what the round that has begun starts from, if it has a commitment."""
        if not self.commitment:
            return None
        return records.Provenance(
            commitment_sha256=self.commitment,
            global_tx_id=assignment.global_tx_id,
            history_sha256=self._history.get("signed"),
            repeats=assignment.repeats,
        )

    def fit(self, assignment: Assignment) -> Draft:
        """Score the global model, train from it, score the result, and apply the client's defences."""
        engine, round_id = self.engine, assignment.round_id
        if self.budget and self.defenses and assignment.repeats is None:
            assignment = replace(assignment, repeats=self.budget.count_repeats(assignment.global_tx_id))
        if assignment.repeats:  # Other noise leaves another state.
            for part in self._history.keys() & {"algorithm", "attributes"}:
                self._history[part] = records.digest_of([self._history[part], assignment.repeats])
        samples, test_samples = self.load_data()
        asked = _asked_in(assignment.global_record)
        seed_libraries(generator(self.seed, round_id, self.node_id, "libraries/scoring"))
        engine.set_parameters(assignment.base)
        before = self._score(test_samples)
        try:
            training, update, count = self.train(assignment, samples, asked)
        except UnfitModel as error:
            raise UnfitModel(f"in round {round_id}, the model of {self.node_id}: {error}") from error
        if self.budget:
            self.budget.spend(assignment.global_record)
        after = self._score(test_samples)
        figures = {
            "num_samples": count,
            "training_accuracy": training.score.accuracy,
            "test_accuracy": after.accuracy,
            "training_loss": publishable(training.score.loss),
            "hyperparameters": asked.published(),
            "base_accuracy": before.accuracy,
        }
        if (metric := self.task.metric) != "accuracy":
            scores = {"base_score": publishable(before.of(metric)), "test_score": publishable(after.of(metric))}
            figures |= {name: score for name, score in scores.items() if score is not None}
        return Draft(assignment, training, self._defended(update, assignment), figures)

    def train(self, assignment: Assignment, samples: Samples, asked: Hyperparameters) -> tuple[Training, Weights, int]:
        """Train, and leave the result in the engine. Returns the training, the update and the number of samples."""
        training = self.new_training(assignment, asked, len(samples))
        return training, training(samples), len(samples)

    def new_training(self, assignment: Assignment, settings: Hyperparameters, num_samples: int) -> Training:
        round_id, algorithm = assignment.round_id, self.algorithm
        model = {tensor.name: assignment.base[tensor.name] for tensor in trained_tensors(self.task.model.tensors)}
        payload = assignment.payload
        if not is_built_in(algorithm):
            model, payload = copy.deepcopy((model, payload))
            seed_libraries(generator(self.seed, round_id, self.node_id, "libraries/algorithm"))
        rng = generator(self.seed, round_id, self.node_id, "training")
        context = ClientContext(
            self.node_id, round_id, model, payload, self._algorithm_state, settings, num_samples, rng
        )
        noise = self._gradient_noise(assignment, num_samples)
        return Training(
            self.engine, self.task.model.tensors, algorithm, assignment.base, context, noise, self.has_hooks
        )

    def final_model(self, draft: Draft) -> Weights:
        """Return the model to send. It may take the memory of the draft's update, which is then lost."""
        is_own = is_built_in(self.algorithm) and not self.has_hooks  # A plug-in may have kept the update's arrays.
        return draft.training.model(draft.update, overwrite=is_own)

    def reply(self, draft: Draft, model: Weights) -> Weights:
        """Show the algorithm the update just as the server will see it. Returns the payload that goes beside it."""
        if type(self.algorithm).reply is Algorithm.reply and not self.task.payloads:
            return {}
        assignment = draft.assignment
        asked, base = _asked_in(assignment.global_record), assignment.base
        context = replace(draft.training.context, hyperparameters=asked, num_samples=draft.figures["num_samples"])
        seed_libraries(generator(self.seed, context.round_id, self.node_id, "libraries/reply"))
        fitting = {name: values for name, values in model.items() if name in base and values.shape == base[name].shape}
        update = update_of(base | fitting, base, self.task.model.tensors)
        with blaming_rule(type(self.algorithm).__name__, "reply"), np.errstate(all="ignore"):
            # Honest training can diverge, and the server then excludes the client.
            return as_payload(
                self.algorithm.reply(update, context), payload_tensors(self.task, "local"), must_be_finite=False
            )

    @property
    def _dp_sgd(self) -> DpSgd | None:
        return next((defense for defense in self.defenses if isinstance(defense, DpSgd)), None)

    def _score(self, test_samples: Samples) -> Score:
        """Score the engine's model. Under DP-SGD there is no score, since no noise protects the test samples."""
        return Score() if self._dp_sgd else self.engine.evaluate(test_samples)

    def _noise_secret(self, assignment: Assignment) -> str | int:
        if assignment.repeats is None:
            return self.secret or self.seed
        # If a silo is made to train one round twice, the same noise on two updates would reveal their difference.
        assert self.secret
        return f"{self.secret}/{assignment.global_tx_id}/{assignment.repeats}"

    def _gradient_noise(self, assignment: Assignment, num_samples: int) -> GradientNoise | None:
        if (defense := self._dp_sgd) is None:
            return None
        asked = _asked_in(assignment.global_record)
        try:
            cost = defense.round_cost(self.task.rounds, asked, num_samples)
        except ValueError as error:
            raise UnfitModel(f"it cannot be trained with dp-sgd: {error}") from None
        key = derive(self._noise_secret(assignment), assignment.round_id, self.node_id, "dp-sgd")
        return GradientNoise(defense.max_norm, cost.noise_multiplier, SecretRandom(key))

    def _defended(self, update: Weights, assignment: Assignment) -> Weights:
        """Apply each defence's `on_client` to the update."""
        tensors, secret, round_id = self.task.model.tensors, self._noise_secret(assignment), assignment.round_id
        for n, defense in enumerate(self.defenses):
            if isinstance(defense, ClientDp):
                defense = defense.for_rounds(self.task.rounds)
            rng = generator(secret, round_id, self.node_id, f"secret/{n}")
            seed_libraries(generator(secret, round_id, self.node_id, f"libraries/{n}"))
            with blaming_rule(type(defense).__name__, "on_client"), np.errstate(all="ignore"):
                given = flatten(update, tensors)
                update = unflatten_update(np.reshape(defense.on_client(given, rng), given.shape), tensors)
        return update


def _asked_in(record: records.GlobalModel) -> Hyperparameters:
    try:
        return Hyperparameters.read(record.hyperparameters)
    except (TypeError, ValueError) as error:
        raise UnfitModel(f"round {record.round_id} asks for training that this client cannot do: {error}") from None
