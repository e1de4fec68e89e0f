"""What every other folder uses. It imports none of them.

- `errors`: the three ways in which a job fails
- `atomic`: files and folders that appear whole, and locks
- `fingerprints`: whether an input is still the same
- `secrets`: keeping tokens out of all that is shown or stored
- `text`: sizes and safe text for people
- `home`: where the embedded defaults live
- `device`: where a process computes
- `extensions`: whether Transformer Engine, Apex and Triton can work here
"""
