"""How quickly the host can feed rows to the cards, however many those are."""

FRONT_ENDS_A_REPLICA = 8


def max_front_ends(num_cores: int, num_replicas: int) -> int:
    """The most processes that tokenize and decode, the supervisor included."""
    return min(num_cores, FRONT_ENDS_A_REPLICA * num_replicas)
