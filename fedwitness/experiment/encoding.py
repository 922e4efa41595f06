"""Lines a silo's data up with the task, so that each input and each output means the same in all silos."""

from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data import meaning
from fedwitness.fl_nodes.data.encoding import encoding_of
from fedwitness.fl_nodes.data.notes import some
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.data.sets.classes import LABEL

from ..errors import BadSetting

MOST_DEVIATIONS = 100


def as_the_task_reads_it(data: DataSet, model: records.ModelSpec) -> DataSet:
    """Return the data with the task's features, outputs and scaling. Its `notes` say what was done to that end."""
    own, task = encoding_of(data), model.encoding
    if task is None:
        raise BadSetting("", "the task does not say how its data is encoded, so it was not made for silos")
    if task.meaning == [phrase[:256] for phrase in data.meaning]:  # As the first release cut a long name.
        task = task.model_copy(update={"meaning": own.meaning})
    if bool(own.target_mean) != bool(task.target_mean):
        who, other = ("this silo", "the task") if own.target_mean else ("the task", "this silo")
        raise BadSetting("objective", f"{who} predicts numbers, and {other} does not. Every silo needs the same.")
    _require_same_vocabulary(own, task)
    targets = _task_targets(data, own, task)  # First, since another label column also changes the features.
    own_features, features = _phrases(own)[0], _phrases(task)[0]
    inputs, notes = [data.train.x, data.test.x], []
    if own_features and features and len(data.input_shape) == 1:
        notes = _require_same_columns(own_features, features, _rare_categories(data, task))
    else:
        _require_same_inputs(data, own, task, model.input_shape)
    if (own_features, own.feature_mean, own.feature_std) != (features, task.feature_mean, task.feature_std):
        inputs = [_rescaled(x, data.meaning, own, task) for x in inputs]
    train, test = map(Samples, inputs, targets, (data.train.groups, data.test.groups))
    return DataSet(
        train,
        test,
        task.classes,
        model.input_mean,
        model.input_std,
        data.vocabulary,
        task.meaning,
        task.feature_mean,
        task.feature_std,
        notes=notes,
        targets=data.targets,
        target_mean=task.target_mean,
        target_std=task.target_std,
    )


def _phrases(encoding: records.Encoding) -> tuple[list[str], list[str]]:
    """Return what each feature and each output stands for. A list is empty if the encoding does not say."""
    for count in len(encoding.feature_mean), 0:
        outputs = encoding.meaning[count : count + encoding.classes]
        if len(outputs) == encoding.classes and all(map(meaning.is_output, outputs)):
            return encoding.meaning[:count], outputs
    return [], []


def _require_same_vocabulary(own: records.Encoding, task: records.Encoding) -> None:
    ours, theirs = (list(filter(meaning.is_vocabulary, encoding.meaning)) for encoding in (own, task))
    if ours and theirs and ours != theirs:
        advice = "Every silo needs the same: use text with tokens: bytes, or a reader of your own with a fixed one."
        raise BadSetting("data", f"its vocabulary is not the task's, so its tokens mean other things. {advice}")


def _task_targets(data: DataSet, own: records.Encoding, task: records.Encoding) -> list[NDArray[Any]]:
    """Return the training and the test `y`, with the task's class numbers or its order of label columns."""
    parts = [data.train.y, data.test.y]
    if data.targets == "classes":
        ours, theirs = (_phrases(e)[1] or [meaning.class_(LABEL, n) for n in range(e.classes)] for e in (own, task))
        numbers = _class_numbers(ours, theirs, np.union1d(*parts))
        return [numbers[y] for y in parts]
    ours, theirs = _phrases(own)[1], _phrases(task)[1]
    if ours and theirs:
        parts = _in_task_order(parts, ours, theirs)
    elif ours or theirs:
        problem = f"{'it' if ours else 'the task'} names its labels ({some(ours or theirs)}), and the other does not"
        raise BadSetting("data", f"{problem}, so their order cannot be checked. Every silo needs the same reader.")
    elif own.classes != task.classes:
        raise BadSetting("data", f"it has {own.classes} {data.targets} to predict, and the task {task.classes}")
    if data.targets == "numbers":
        distances = np.abs((parts[0] - task.target_mean) / task.target_std).mean(axis=0)
        for n in np.flatnonzero(distances > MOST_DEVIATIONS):
            raise _too_far(theirs[n] if theirs else f"column {n} of y")
    return parts


def _in_task_order(parts: Sequence[NDArray[Any]], own: Sequence[str], task: Sequence[str]) -> list[NDArray[Any]]:
    """Put the label columns in the task's order. A tag that no row here has becomes a column of 0."""
    own_places, places = ({phrase: n for n, phrase in enumerate(phrases)} for phrases in (own, task))
    advice = "Every silo needs the same columns under data.label."
    for phrase in (phrase for phrase in own if phrase not in places):
        if meaning.is_tag(phrase) and meaning.is_tag(task[0]):
            raise _unknown(phrase)
        raise BadSetting("data.label", f"it has {phrase!r}, and the task has {some(task)}. {advice}")
    for phrase in (phrase for phrase in task if phrase not in own_places and not meaning.is_tag(phrase)):
        raise BadSetting("data.label", f"the task has {phrase!r}, and this silo has not. {advice}")
    columns = [own_places.get(phrase, len(own)) for phrase in task]
    return [np.pad(y, ((0, 0), (0, 1))).take(columns, axis=1) for y in parts]


def _require_same_inputs(data: DataSet, own: records.Encoding, task: records.Encoding, shape: list[int]) -> None:
    """Check data whose features have no names to line up by."""
    ours, theirs = ([phrase for phrase in e.meaning if not meaning.is_output(phrase)] for e in (own, task))
    for our, their in zip_longest(ours, theirs, fillvalue="nothing"):
        if our != their:
            raise BadSetting("data", f"it has {our!r} where the task has {their!r}. Every silo needs the same.")
    if list(data.input_shape) != shape or len(own.feature_mean) != len(task.feature_mean):
        raise BadSetting("data", f"its inputs have the shape {list(data.input_shape)}, and the task's {shape}")


def _rare_categories(data: DataSet, task: records.Encoding) -> set[str]:
    """Return the features that so few rows have that a survey leaves them out, if the task comes from one."""
    if meaning.RARE_CATEGORIES not in task.meaning:
        return set()
    middle = (0.5 - np.array(data.feature_mean)) / data.feature_std
    counts = np.count_nonzero(data.train.x > middle, axis=0) + np.count_nonzero(data.test.x > middle, axis=0)
    return {meaning.shortened(data.meaning[n]) for n in np.flatnonzero(counts < meaning.FEWEST_ROWS).tolist()}


def _require_same_columns(own: Sequence[str], task: Sequence[str], rare: Collection[str]) -> list[str]:
    """Check that a table lines up with the task's, and give notes on where they differ."""
    own_columns, columns = ({meaning.column_of(phrase) for phrase in phrases} for phrases in (own, task))
    advice = "Every silo needs the same columns, with the same ones categorical."
    for column in sorted(own_columns ^ columns):
        who, other = ("it", "the task") if column in own_columns else ("the task", "this silo")
        raise BadSetting("data", f"{who} has the column {column!r}, and {other} has not. {advice}")
    valued = {meaning.column_of(phrase) for phrase in task if not meaning.is_gap(phrase)}
    unmarked, unscaled, unnamed, known = [], [], [], set(task)
    for phrase in (phrase for phrase in own if phrase not in known):
        column = meaning.column_of(phrase)
        if meaning.is_gap(phrase):
            unmarked.append(column)
        elif meaning.is_number(phrase) and column not in valued:
            unscaled.append(column)
        elif meaning.is_number(phrase) or meaning.number(column) in known:
            raise BadSetting("data.categorical", f"the task reads the column {column!r} in another way. {advice}")
        elif phrase in rare:
            unnamed.append(phrase)
        else:
            raise _unknown(phrase)
    notes = []
    if any(map(meaning.is_gap, own)):
        notes.append("The task's means take the place of this silo's own in the gaps.")
    if unmarked:
        notes.append(f"The task has no feature to mark the gaps of {some(unmarked)}, so they go unmarked.")
    if unscaled:
        notes.append(f"Left out {some(unscaled)}, for which the task has no scale, and only marks the gaps.")
    if unnamed:
        notes.append(f"The task has no feature for {some(unnamed)}. The few rows get 0 for every category.")
    return notes


def _class_numbers(own: Sequence[str], task: Sequence[str], occurring: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the task's number for each of the silo's classes."""
    places, numbers = {phrase: n for n, phrase in enumerate(task)}, np.zeros(len(own), np.int64)
    for n in occurring:
        if own[n] not in places:
            raise _unknown(own[n], f" Its classes are: {some(task[:5])}{', ...' * (len(task) > 5)}.")
        numbers[n] = places[own[n]]
    return numbers


def _unknown(phrase: str, more: str = "") -> BadSetting:
    advice = "To include it, the server's config must list all under data.values, or set renumber: false."
    return BadSetting("data", f"it has {phrase!r}, which the task does not know.{more} {advice}")


def _too_far(column: str) -> BadSetting:
    problem = f"{column} lies over {MOST_DEVIATIONS} of the task's deviations from the task's mean"
    return BadSetting("data", f"on average, {problem}. Is it in another unit?")


def _rescaled(
    x: NDArray[Any], phrases: Sequence[str], own: records.Encoding, task: records.Encoding
) -> NDArray[np.float32]:
    """Undo the silo's own scaling of the features, and apply the task's."""
    raw = x.reshape(-1, len(own.feature_mean)) * np.array(own.feature_std) + own.feature_mean
    own_features, features = _phrases(own)[0], _phrases(task)[0]
    is_table = bool(own_features and features and x.ndim == 2)
    if is_table:
        raw = _lined_up(raw, phrases[: len(own_features)], features, task.feature_mean)
    scaled = (raw - task.feature_mean) / task.feature_std
    for n in np.flatnonzero(np.abs(scaled).sum(axis=0) > MOST_DEVIATIONS * len(scaled)):
        # A category or a gap that is rare at the server may be common here.
        if not is_table or meaning.is_number(features[n]):
            feature = features[n] if is_table else f"feature {n}"
            if is_table and task.feature_std[n] == 1:  # What a constant is scaled by.
                problem = f"{feature} is always {task.feature_mean[n]:g} in the server's data, so it has no scale"
                advice = "List it under data.ignore in every config, or give the server other data, in a new task."
                raise BadSetting("data", f"{problem} for this silo's values. {advice}")
            raise _too_far(feature)
    return np.asarray(scaled if is_table else scaled.reshape(x.shape), np.float32)


def _lined_up(raw: NDArray[Any], own: Sequence[str], task: Sequence[str], means: Sequence[float]) -> NDArray[Any]:
    """Give unscaled rows the task's features: its mean for a missing number, and 0 for a category that is not here."""
    features, places = dict(zip(own, raw.T, strict=True)), {phrase: n for n, phrase in enumerate(task)}
    lined_up = np.tile(np.where(list(map(meaning.is_number, task)), means, 0.0), (len(raw), 1))
    for phrase, values in features.items():
        if (n := places.get(meaning.shortened(phrase))) is not None:
            gaps = features.get(meaning.gap_of(phrase)) if meaning.is_number(phrase) else None
            lined_up[:, n] = values if gaps is None else np.where(gaps > 0.5, means[n], values)
    return lined_up
