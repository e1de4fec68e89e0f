"""The kinds of which a layer is made, one to a file. `architecture` registers them.

- `base`: what a kind answers for
- `attention`, `latent`, `sparse`, `delta_net`, `mamba`: mixers
- `dense`, `experts`: MLPs
"""
