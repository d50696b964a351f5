"""What a study found, for programs and for people: `Result`, `Fit`, text, CSV and HTML."""
