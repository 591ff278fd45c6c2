"""What routing raises, and what it warns of."""


class RoutingError(RuntimeError):
    """The pipeline cannot be routed, or cannot run as it is placed."""


class RoutingWarning(RuntimeWarning):
    """The pipeline runs, but far more slowly than its GPUs allow."""
