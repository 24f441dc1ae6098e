"""How much of a grid a GPU runs at once."""


def resident_clusters(blocks: int, multiprocessors: int) -> int:
    """Returns how many clusters of that size run at once. Large ones leave some multiprocessors stranded."""
    return max(1, (multiprocessors if blocks <= 2 else multiprocessors * 10 // 11) // blocks)
