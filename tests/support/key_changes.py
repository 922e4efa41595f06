"""Changes a key in a `History`, as an owner and a silo would."""

from fedwitness.chaincode import records
from fedwitness.network.authority import Authority


def new_key(history, name):
    """Another key for that name, from the consortium's first organisation."""
    authority = min(history.signers["client-2"].path.parents[1].rglob("ca.*.pem"))
    folder = history.nodes.parent / "new-keys"
    return Authority(authority).enrol(name, folder / f"{len(list(folder.glob('*')))}.pem")


def consent_of(history, old, new):
    keys = (signer.identity.public_key for signer in (old, new))
    message = records.consent_bytes(history.signers["server"].identity.public_key, old.node_id, *keys)
    return {"by_old_key": old.sign(message).hex(), "by_new_key": new.sign(message).hex()}


def change_key(history, old, new, by="server", **changes):
    """With no `new`, it revokes."""
    fields = {
        "task_id": history.task_id,
        "node_id": by,
        "sequence": history.roster.changes + 1,
        "member_id": old.node_id,
        "role": "client",
        "old_key": old.identity.public_key,
        "new_key": new and new.identity.public_key,
        "consent": None,
        "last_round": history.opening and history.opening["round_id"],
    } | changes
    history.send(by, "keyChange", fields)
    history.roster.change(records.KeyChange.model_validate(fields))
    history.signers[old.node_id] = new or old


def replace_key(history, name, *, consent):
    """Returns the old key and the new."""
    old, new = history.signers[name], new_key(history, name)
    change_key(history, old, new, consent=consent_of(history, old, new) if consent else None)
    return old, new
