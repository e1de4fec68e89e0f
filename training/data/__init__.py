"""From a user's files to global batches: read, check, tokenize once, pack, shuffle and blend.

- `sources`: all that `data.*` names, prepared before any rank starts
- `reading`: from files to texts and chats
- `tokenizing`: from those to tokens, and which of them are learned
- `images`: a chat's pictures, from their files to the tower's inputs
- `documents`: the tokens on disk, in the `cache`
- `packing`: their places in sequences, which ranks read as `batches`
- `preview`: what all that comes to, for people
- `earlier`: the data of a run of format 1
- `vocabulary`: the model's tokenizer and configs, as training changes them
- `corpus`: the default text, and loading a tokenizer
- `sampler`, `seeding`: the batches of a plugin's dataset
"""

__all__: list[str] = []
