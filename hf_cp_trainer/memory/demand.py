"""The memory that a step needs if it keeps nothing, and how many of its layers' inputs must go to the host."""

import math
from dataclasses import dataclass, replace

from hf_cp_trainer.memory.offload import MAX_PREFETCHED_BYTES
from hf_cp_trainer.memory.pinned import POOL

ESTIMATE_ERROR = 0.1  # of the estimate of the working memory, either way
USABLE = 0.97  # of the free memory; the rest is for the allocator's rounding, and for batches with other documents


def first_movable_layer(trains_weights: bool) -> int:
    """Return the first layer whose input is freed by offloading it.

    transformers makes a frozen embedding's output a leaf that requires a gradient, and autograd holds on to that.
    """
    return 0 if trains_weights else 1


@dataclass(frozen=True)
class Demand:
    """How far memory rises from the decoder's start to the first layers of backward, when all inputs are still held.

    Args:
        working_bytes: All but the layers' inputs. It is mostly one layer's activations and their gradients.
        input_bytes: One layer's input.
        num_layers: The number of layers.
        first_movable: The first layer whose input is freed by offloading it.
        chunk_saving: What smaller chunks in the MLPs take off `working_bytes`.
    """

    working_bytes: float
    input_bytes: int
    num_layers: int
    first_movable: int = 0
    chunk_saving: float = 0

    def device_bytes(self, offloaded: int) -> float:
        """Return the rise if the inputs of that many layers are on the host."""
        return self.working_bytes + (self.num_layers - offloaded) * self.input_bytes

    def host_bytes(self, offloaded: int) -> int:
        return offloaded * POOL.rounded(self.input_bytes)

    def most_offloaded(self, host_room: float) -> int:
        """Return how many inputs the host has room for, and are worth moving there."""
        in_use = 2 if self.input_bytes <= MAX_PREFETCHED_BYTES else 1  # the running layer's, and the next one's
        return max(0, min(self.num_layers - self.first_movable - in_use, int(host_room // self.host_bytes(1))))

    def least_device_bytes(self, host_room: float) -> float:
        """Return the rise with all that helps: the most inputs offloaded, and small chunks."""
        return self.device_bytes(self.most_offloaded(host_room)) - self.chunk_saving

    def needs_small_chunks(self, device_room: float, host_room: float) -> bool:
        """Whether offloading alone leaves too little room, and small chunks give more."""
        return self.chunk_saving > 0 and self.device_bytes(self.most_offloaded(host_room)) > device_room

    def layers_to_offload(self, device_room: float, host_room: float) -> int:
        """Return the fewest with which the step fits. If it cannot fit, return as many as help."""
        missing = self.device_bytes(0) - device_room
        return min(max(0, math.ceil(missing / self.input_bytes)), self.most_offloaded(host_room))

    def plus(self, nbytes: float) -> "Demand":
        return replace(self, working_bytes=self.working_bytes + nbytes)

    def at_most(self) -> "Demand":
        """Return the demand that this estimate does not exceed, if it is as good as it should be."""
        return self.plus(ESTIMATE_ERROR * self.working_bytes)

    def at_least(self) -> "Demand":
        return self.plus(-ESTIMATE_ERROR * self.working_bytes)

    def bounds(self, error: float, ratio: float) -> tuple["Demand", "Demand"]:
        """Return the lowest and the highest demand, from this estimate and from the measurement of another batch.

        The estimate's error may be a constant, or grow with the batch.

        Args:
            error: The bytes by which that batch needed more than its estimate.
            ratio: This batch's size, relative to that one's.
        """
        is_similar = abs(ratio - 1) < ESTIMATE_ERROR
        lowest, highest = (self, self) if is_similar else (self.at_least(), self.at_most())
        return lowest.plus(min(error, ratio * error)), highest.plus(max(error, ratio * error))
