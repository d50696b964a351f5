"""Channels carry a worker's vector of real numbers inside its budget."""

from fedshot.uplinks.base import Received
from fedshot.uplinks.quantiser import Quantiser
from fedshot.uplinks.sampler import Sampler

__all__ = ["Channel", "Quantiser", "Received", "Sampler"]

Channel = Quantiser | Sampler
