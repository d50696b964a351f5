"""One-shot federated learning: one message of at most B bits from each worker."""
