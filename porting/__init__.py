"""Probe another repository, generate its FSDP2 plugins, and prove them.

- `spec`: what to port, which with the user's settings is the `subject`
- `reading`: the source's files, as text
- `source`: its code, run, and left `untouched`
- `recording`: what its training script does. Without a command, `probing` guesses
- `generating`: the plugins and the profile
- `gates`: the proof
"""

__all__: list[str] = []
