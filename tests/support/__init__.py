"""Tiny real models, small environments and helpers that the tests share."""
