"""What every other folder uses. It imports none of them.

- `errors`: the ways in which a job fails, and whose fault an error is
- `limits`: how large each input may be
- `atomic` files, and the `staging` of folders that appear whole
- `owned`: our list of the files in a folder, with their `checksums`. Only those are removed
- `locks`: who is writing a folder, and who is reading it
- `interrupts`: holding Ctrl-C back
- `processes`: ending one with all that it started
- `fingerprints`: whether an input is still the same, and `machine`: whether the rest is
- `secrets`: keeping tokens out of all that is shown or stored
- `text`: sizes and safe text for people
- `home`: where the embedded defaults live
- `device`: where a process computes
- `extensions`: whether Transformer Engine, Apex and Triton can work here
"""
