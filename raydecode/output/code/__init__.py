"""Names and digests a user's sampler or transform, so that a run notices when it is edited."""
