"""The built-in losses, one to a file. `fedshot.models.FAMILIES` lists them."""
