"""From texts and chats to tokens, and which of them are learned.

- `tokens`: a model's tokenizer, in bounded memory
- `template`: its chat template, with that one's habits and stop tokens
- `turns`: what the model has to write at each turn of a chat. This is the one rule
- `coverage`: what of a chat would not reach the tokens
- `chats`: a chat's samples, with the tokens of its `images`
- `encoder`: a batch of rows, which the `workers` take on all cores
"""
