"""What fedshot needs of the operating system: addresses, files and processes."""
