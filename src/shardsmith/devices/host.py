"""Reading a device's results, which is the one way in which a step makes the host wait."""

from torch import Tensor


def to_host(tensor: Tensor) -> Tensor:
    """Copy a tensor to the host, once all the work queued before it is done.

    If that work includes a collective, this also waits for other ranks.
    """
    return tensor.to("cpu", copy=True)
