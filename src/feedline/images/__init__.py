"""Decode, crop, resize and encode images. Decoding and encoding do not import torch."""
