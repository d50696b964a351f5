"""The aggregator: collects signals and computes the result."""
