"""The steps from rows to sums, and what each party knows at each."""
