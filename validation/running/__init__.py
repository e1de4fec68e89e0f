"""Runs the two models that the gates compare: the reference, and the checkpoint's."""
