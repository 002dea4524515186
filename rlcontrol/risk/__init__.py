"""The whole law of the return, and policies that optimise its tail."""
