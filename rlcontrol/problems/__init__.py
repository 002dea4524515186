"""Ready-made models. Their numeric parameters can be vmapped and differentiated."""

from rlcontrol.problems.grids import slippery_grid, windy_cliff
from rlcontrol.problems.random import garnet
from rlcontrol.problems.stock import bike_stock, perishable_stock

__all__ = ["bike_stock", "garnet", "slippery_grid", "perishable_stock", "windy_cliff"]
