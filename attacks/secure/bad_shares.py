from dataclasses import dataclass
from typing import Any, Literal

from ..base import Attack, PhaseContext


@dataclass(frozen=True)
class BadShares(Attack):
    """A client deals false shares of its seed and vanishes, or gives a false tag, seed or share.

    - `escrow`: its shares give another seed than the one that it commits to. It never opens.
    - `unreadable`: its guardians cannot decrypt their shares. It never opens.
    - `tag`: it confirms the sum with a tag that is not its vector's.
    - `seed`: it opens a false seed.
    - `share`: as a guardian, it opens false shares. It is asked only if another client has not opened.
    """

    how: Literal["escrow", "unreadable", "tag", "seed", "share"] = "escrow"

    def attack_phase_reply(self, reply: dict[str, Any], context: PhaseContext) -> dict[str, Any] | None:
        def forged(value: str) -> str:
            return context.rng.bytes(len(value) // 2).hex()

        match self.how, reply["phase"]:
            case "escrow", "confirm":
                reply["seed_sha256"] = forged(reply["seed_sha256"])
            case "unreadable", "confirm":
                for share in reply["escrow"].values():
                    share["encrypted"] = forged(share["encrypted"])
            case "escrow" | "unreadable", "open":
                return None
            case "tag", "confirm":
                reply["tag"] = forged(reply["tag"])
            case "seed", "open":
                reply["seed"] = forged(reply["seed"])
            case "share", "shares":
                reply["shares"] = {dealer: forged(share) for dealer, share in reply["shares"].items()}
        return reply
