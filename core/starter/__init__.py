"""`init`: proposes a study file for a folder of tables."""
