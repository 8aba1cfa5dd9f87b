"""The study file, data, the encoder, training, inference and the study folder."""
