"""The FSDP2 backend, for transformers' causal models and for the models of plugins."""
