"""The training loop, its methods, and running one trial."""
