"""What is minimised: losses, coordinates and the Newton solver."""
