# Submit the ranks as a Slurm job, which the flow follows. Combine it with gpu, node or cluster.
cluster:
  launcher: slurm
