"""What the analyst asks for: the study's keys, its file, drafts of it, and its formula as terms."""

from fedshot.study.keys import SMALLEST_FLEET, Column, Positive, Study

__all__ = ["SMALLEST_FLEET", "Column", "Positive", "Study"]
