#!/bin/bash
#SBATCH --ntasks=2
#SBATCH --time=04:00:00
# SLURM sends SIGUSR1 to the ranks two minutes before the time limit, and SIGTERM when it pre-empts the job.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun python preemptible.py "runs/$SLURM_JOB_ID"
status=$?
if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
