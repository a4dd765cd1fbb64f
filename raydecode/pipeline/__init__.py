"""Jobs: planning work units, and running them on Ray Data or in the caller's process."""
