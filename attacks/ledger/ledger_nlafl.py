from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedwitness.fl_nodes.defenses.upsample import Ranking

from ..base import Context, Knowledge
from ..traffic.targeted import TargetedDrop


@dataclass(frozen=True)
class LedgerNlafl(TargetedDrop):
    """A member drops the `count` clients that the public metadata shows to know what the global model does not.

    They are those whose `test_accuracy` lies furthest above their `base_accuracy`, from the second round on. It
    needs no model and no data, and it cannot aim at a class. It first chooses after `watch` + 1 rounds.
    """

    watch: Annotated[int, Field(ge=1)] = 30
    reads_ledger = needs_classes = True

    def attack_round(self, known: Knowledge, context: Context) -> None:
        state = context.state
        ranking, finished = Ranking(state.setdefault("ranking", {})), state.get("finished", -1) + 1
        state["finished"] = finished
        for record in known.records:
            if finished > 1 and record["role"] == "local":
                ranking.observe(record["node_id"], record["base_accuracy"], record["test_accuracy"])
        if finished > self.watch:
            self.pick(ranking.lowest(self.count, context.clients), context)
