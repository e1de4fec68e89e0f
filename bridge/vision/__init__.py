"""Vision-language models: a text family, inside the wrapper that transformers has for it.

- `family`: how one is declared, and `families`: all of them, with `qwen` and `ernie`
- `config`: the wrapper's config, and the text model's within it
- `plan`: the moves of the tower and the projector, beside the text model's
"""
