"""Drawing episodes from a model."""
