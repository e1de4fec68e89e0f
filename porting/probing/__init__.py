"""Run a source's entry points, and find the expressions that adapt them.

How to call something is decided by its signature, never by trying until nothing raises. So an
error in the source is reported, and not worked around.
"""
