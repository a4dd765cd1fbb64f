"""Stored indexes: a folder of Parquet entries, and a directory that finds a video's."""
