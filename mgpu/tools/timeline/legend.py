"""What the terminal and the plot agree on: which waits are shown, and in what colour."""

from mgpu.tools.timeline.roles import Timeline

COLOURS = ("#2166ac", "#e08214", "#1b9e77", "#c51b7d", "#7570b3", "#a6761d", "#56b4e9", "#555555")
LEAST_SHARE = 0.005


def numbered_causes(timeline: Timeline) -> dict[str, int]:
    """Returns the position of each cause's colour. The rarest causes share the last."""
    return {cause: min(number, len(COLOURS) - 1) for number, cause in enumerate(timeline.causes())}
