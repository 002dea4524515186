"""Ready-made models. Their numeric parameters can be vmapped and differentiated."""

from rlcontrol.problems.chains import forest, gambler, river_swim
from rlcontrol.problems.grids import slippery_grid, windy_cliff
from rlcontrol.problems.random import garnet
from rlcontrol.problems.resources import car_rental, energy_storage
from rlcontrol.problems.stock import bike_stock, perishable_stock

__all__ = [
    "bike_stock",
    "car_rental",
    "energy_storage",
    "forest",
    "gambler",
    "garnet",
    "perishable_stock",
    "river_swim",
    "slippery_grid",
    "windy_cliff",
]
