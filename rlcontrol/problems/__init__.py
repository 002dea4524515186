"""Ready-made models. Their numeric parameters can be vmapped and differentiated."""

from rlcontrol.problems.grids import windy_cliff
from rlcontrol.problems.random import garnet
from rlcontrol.problems.stock import bike_stock

__all__ = ["bike_stock", "garnet", "windy_cliff"]
