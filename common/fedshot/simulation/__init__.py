"""Rehearsals on synthetic rows or on a table's, through the same plans and packed bits as a deployment."""

from fedshot.simulation.experiment import Experiment, Summary, simulate
from fedshot.simulation.fleet import SyntheticFleet
from fedshot.simulation.problems import PROBLEMS
from fedshot.system.pool import open_pool

__all__ = ["PROBLEMS", "Experiment", "Summary", "SyntheticFleet", "open_pool", "simulate"]
