"""Runs the two models that the gates compare: the reference, and the checkpoint's."""

from ...common.extensions import hide_unusable

hide_unusable()
