"""Says why an attack cannot act with secure aggregation, or without it, so that its scenario is refused."""

from fedwitness.fl_nodes.parts import is_built_in

from .base import SECURE_HOOKS, Attack, overridden

# What an attack counts on if it declares that capability or has that hook.
_CAPABILITIES = {
    "sees_honest": "is shown the honest clients' updates",
    "reads_ledger": "reads each client's figures on the ledger",
    "needs_plaintext": "reads the clients' models on the wire",
}
_HOOKS = {
    "attack_weights": "weighs each client's model",
    "attack_serve_local": "changes the model that a client serves",
    "attack_record": "changes the record of a client's model",
}


def why_unfit(attack: Attack, *, is_secure: bool) -> str | None:
    """Return the rest of a sentence that starts with the attack's name, or None if the attack fits."""
    if not is_secure:
        is_unfit = overridden(attack, SECURE_HOOKS)
        return "acts on secure aggregation, which is off. Set `secure_aggregation: true`." if is_unfit else None
    if attack.works_on_sums:
        return None
    turn_off = "`secure_aggregation: false`."
    if attack.works_on_sums is not None:
        return f"cannot act on a masked vector. Choose another attack, or set {turn_off}"
    needs = [what for name, what in _CAPABILITIES.items() if getattr(attack, name)]
    needs += [_HOOKS[hook] for hook in overridden(attack, tuple(_HOOKS))]
    if not needs:
        return None
    if not is_built_in(attack):
        advice = "If it is written for masked vectors, give it `works_on_sums = True`. Otherwise set"
    elif attack.sees_honest:
        advice = "Set `knowledge: partial`, or"
    elif attack.needs_plaintext:
        advice = "Set `channel: encrypted`, or"
    else:
        advice = "Choose another attack, or set"
    return f"{needs[0]}, which secure aggregation rules out. {advice} {turn_off}"
