"""Jobs on Ray: units of work, the actors that do them, and the guard around each video."""
