"""Channels carry a worker's vector of real numbers inside its budget."""

from fedshot.channels.base import Received
from fedshot.channels.quantiser import Quantiser

__all__ = ["Channel", "Quantiser", "Received"]

Channel = Quantiser
