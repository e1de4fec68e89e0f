"""Starting ranks and other processes.

- `placement`: where a job's ranks start
- `launcher`: starting them on one machine, through `torchrun`
- `supervision`: following them until they have ended
- `forking`: a launcher that imports once for all its ranks on a CPU
- `rendezvous`: where several nodes find each other
- `slurm`: a Slurm job, whose script is `sbatch`
- `process`: the life of a rank's process
- `isolated`: a call in a process of its own
- `diagnosis`: what `doctor` says of all this
"""
