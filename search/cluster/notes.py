"""What a search on a cluster tells whoever started it."""

# After either note, `submit` has nothing left to wait for.
CHECKS_PASSED = "The nodes see the study folder and the encoder."
NODE_STARTING = "The autoscaler is starting a node, which may take some minutes."
# Ray sets it in every job.
JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
