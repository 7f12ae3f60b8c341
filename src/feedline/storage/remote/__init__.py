"""Stores and source files in object storage."""
