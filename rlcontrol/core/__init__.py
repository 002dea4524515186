"""What every layer stands on: checks, arithmetic, batching and the training loop."""
