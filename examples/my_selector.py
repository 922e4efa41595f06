class InTurn:
    """Goes round the clients in order."""

    def __call__(self, clients, size, context):
        first = (context.round_id - 1) * size
        return [clients[(first + n) % len(clients)] for n in range(size)]
