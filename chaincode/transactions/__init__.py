"""The registry of record types. Each has a file here with its schema, its rule and the keys that it reads.

To add one, write its file and list it below. Raise `RECORDS_VERSION` in ledger_gateway/fabric/calls.py too,
so that a channel with an older chaincode is noticed before a run starts.
"""

from typing import Any

from . import (
    address_change,
    admission,
    commitment,
    decline,
    finish,
    global_model,
    join,
    key_change,
    local_model,
    mask_key,
    phases,
    removal,
    scoring,
    survey,
    task,
    withdrawal,
    witnessing,
)
from .base import RecordType

RECORD_TYPES: tuple[RecordType[Any], ...] = (
    *survey.SURVEY_TYPES,
    task.TaskType(),
    admission.AdmissionType(),
    removal.RemovalType(),
    key_change.KeyChangeType(),
    withdrawal.WithdrawalType(),
    join.JoinType(),
    address_change.AddressChangeType(),
    commitment.CommitmentType(),
    global_model.GlobalModelType(),
    local_model.LocalModelType(),
    mask_key.MaskKeyType(),
    *phases.PHASE_TYPES,
    decline.DeclineType(),
    witnessing.WitnessCallType(),
    witnessing.WitnessReportType(),
    scoring.ScoreRequestType(),
    scoring.ScoreReplyType(),
    finish.FinishType(),
)
