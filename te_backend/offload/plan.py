"""Which saved tensors leave, and when: fixed, or as much as the link to the host can hide."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

Slot = tuple[int, int]  # a layer, and a tensor's place among those that it saves

HEADROOM = 0.95  # of the link's measured rate


class OffloadPlan(NamedTuple):
    """The first `layers` are offloaded, apart from the slots that `stay`. Each is released once
    the layer `window` after it has run forward, and reloaded once that layer has run backward."""

    layers: int
    window: int
    stay: frozenset[Slot] = frozenset()


def fixed_plan(layers: int, count: int) -> OffloadPlan:
    """Offloads the first `layers` of `count`, as late as the memory that this saves allows."""
    return OffloadPlan(layers, max(count - layers, 1))


def hidden_plan(
    sizes: Mapping[Slot, int], seconds: Sequence[float], rate: float, most: int
) -> OffloadPlan:
    """The plan that moves most, of those whose copies all end before their layer's release.

    `seconds` is each layer's forward time. Backward takes longer, so it hides the way back too.
    """
    starts = [sum(seconds[:layer]) for layer in range(len(seconds) + 1)]
    totals = [sum(size for (at, _), size in sizes.items() if at == layer) for layer in range(most)]
    best, most_moved = OffloadPlan(0, len(seconds)), 0
    for layers in range(1, min(most, len(seconds) - 1) + 1):
        window, link_is_free, moved = len(seconds) - layers, 0.0, 0
        saved, stay = [0] * layers, set()
        for (layer, place), size in sorted(item for item in sizes.items() if item[0][0] < layers):
            saved[layer] += size
            is_made = starts[layer] + seconds[layer] * saved[layer] / totals[layer]
            end = max(link_is_free, is_made) + size / (rate * HEADROOM)
            if end <= starts[layer + window + 1]:
                link_is_free, moved = end, moved + size
            else:
                stay.add((layer, place))
        if moved > most_moved:
            best, most_moved = OffloadPlan(layers, window, frozenset(stay)), moved
    return best
