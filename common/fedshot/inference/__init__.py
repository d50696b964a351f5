"""How far to trust a solution: its standard errors, the verdict, and the pooled fit to compare it with."""
