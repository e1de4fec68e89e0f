"""From a user's files to texts and chats.

- `folders`: which files an entry of `data.path` names, and their splits
- `files`, `tables`, `arrow`, `hub`: their `rows`, each with its place
- `indexed`: Megatron's own tokenized files
- `forms`: what a row's columns mean, and `messages`: what a chat's do
- `schema`: what the results must be like
"""
