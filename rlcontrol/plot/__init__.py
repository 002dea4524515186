"""Pictures, on matplotlib. Each function takes `ax=`, or makes a figure, and returns the axes."""

from rlcontrol.plot.curves import distribution, learning_curve, regret_curve
from rlcontrol.plot.diffusions import feedback, paths
from rlcontrol.plot.tables import grid, policy

__all__ = ["distribution", "feedback", "grid", "learning_curve", "paths", "policy", "regret_curve"]
