"""From a manifest's rows to an Arrow table of frames, in one process and without Ray."""
