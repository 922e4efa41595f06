from dataclasses import dataclass
from typing import Any, Literal

from ..base import Attack, PhaseContext


@dataclass(frozen=True)
class IsolateClient(Attack):
    """The server tries to open the update of one client: the first victim in each group.

    - `roster`: it asks only the victim for a masked vector.
    - `sum`: it declares the others dropped, and asks the victim to confirm a sum of one.
    - `recover`: it declares the victim dropped, which opens its pair masks, and then asks for shares of its seed.
    - `retry`: once the sum is open, it starts an attempt without the victim, to subtract the two sums.
    """

    how: Literal["roster", "sum", "recover", "retry"] = "sum"

    def attack_phase_request(self, plan: dict[str, Any], context: PhaseContext) -> dict[str, Any]:
        first = context.requests[0]["clients"] if context.requests else context.asked
        if (victim := next((client for client in first if client in context.clients), None)) is None:
            return plan
        last = context.requests[-1]["phase"] if context.requests else None
        is_in = victim in context.asked and victim not in plan["excluded"]
        others = [client for client in context.asked if client != victim]
        match self.how, last, plan["phase"]:
            case "roster", None, "roster":
                return plan | {"excluded": dict.fromkeys(others, "absent")}
            case "sum", "roster", "sum" if is_in:
                return plan | {"excluded": dict.fromkeys(others, "dropped-out")}
            case "recover", "roster", "sum" if is_in:
                return plan | {"excluded": plan["excluded"] | {victim: "dropped-out"}}
            case "recover", "unmask", _:
                return plan | {"phase": "recover", "missing": [*plan["missing"], victim]}
            case "retry", "unmask" | "recover", "result" if is_in:
                return plan | {"phase": "roster", "excluded": {victim: "dropped-out"}}
        return plan
