"""Channels carry a worker's vector of real numbers inside its budget."""

from fedshot.channels.base import Received
from fedshot.channels.quantiser import Quantiser
from fedshot.channels.sampler import Sampler

__all__ = ["Channel", "Quantiser", "Received", "Sampler"]

Channel = Quantiser | Sampler
