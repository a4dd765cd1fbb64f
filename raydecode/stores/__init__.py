"""What is stored about videos for later jobs to use: their indexes, and proxies."""
