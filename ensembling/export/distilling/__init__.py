"""The best one model that can stand in for an ensemble: a checkpoint, a soup or a student."""
