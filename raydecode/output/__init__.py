"""The output folder of `extract`: parts, error files, and commit records for resuming."""
