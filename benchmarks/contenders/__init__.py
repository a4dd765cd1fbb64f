"""What runs inside the timed processes. Each imports only what it needs, when it needs it."""
