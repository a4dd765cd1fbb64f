"""What each public function does, on the driver and in a worker. Start at `run`."""
