"""What is stored of a study, in either store: a head, the plans, a log of signals and a few records."""
