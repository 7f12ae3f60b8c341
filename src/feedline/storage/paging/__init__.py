"""Bring blocks into memory on demand: the disk cache, read-ahead, page advice and verification."""
