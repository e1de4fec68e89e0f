"""The gates of a port.

- `knowledge`: the claims about both repositories, and the plugins' `contracts`
- `local`: those that need no ranks, and the `checks` that they run
- `distributed`: those on real ranks: each a `rank` that reports a `comparison` of `batches`
- `recorded`, `replay`: the claims and the ranks of a port by a command
- `risks`: what no gate can settle
"""
