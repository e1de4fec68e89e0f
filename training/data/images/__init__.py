"""The images of chats.

- `reading`: from a row's reference to checked bytes, and from those to a picture
- `processor`: a model's processor, which makes tokens and the tower's inputs of pictures
- `table`: where each image's tokens and bytes lie, in the cache
- `loader`: decoding them beside the training
"""
