"""Describe a picture, byte by byte."""
