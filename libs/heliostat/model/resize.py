"""Growing a running node in place, which Kubernetes can do for a pod's CPU and memory."""

from dataclasses import dataclass, field

from heliostat.model.resources import Resources

# An instance that could not grow is remembered for at least this long, even if it has gone.
OBSTACLE_KEPT_S = 600.0


@dataclass(frozen=True, slots=True)
class ResizeLimits:
    largest: Resources
    """CPU and memory. A node that grows is given both, as Ray's autoscaler does it."""
    timeout_s: float


@dataclass(frozen=True, slots=True)
class ResizeState:
    """Of an instance that is growing, or that can grow no further. Any other may be asked to."""

    node_type: str
    target: Resources = field(default_factory=dict)
    """While a resize is under way: the CPU and memory that its node is to have."""
    obstacle: str = ""
    """Why it cannot have its type's largest size."""
    obstacle_time_s: float = 0.0


def growth(size: Resources, target: Resources) -> Resources:
    """What `target` has more of than `size`, and by how much."""
    return {name: more for name, units in target.items() if (more := units - size.get(name, 0)) > 0}
