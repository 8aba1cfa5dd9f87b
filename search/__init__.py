"""Which recipes to try, when to give up on one, and running them on Ray."""
