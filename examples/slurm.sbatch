#!/bin/bash
# A run that outlasts any time limit, with one task for each GPU:
#
#     sbatch examples/slurm.sbatch stoker train mine.yaml run.dir=/shared/runs/mine
#     sbatch examples/slurm.sbatch python my_loop.py
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300   # the run saves and stops; allow for a step and a save
#SBATCH --requeue
#SBATCH --open-mode=append

# Some versions of srun don't take --cpus-per-task from the job.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@"
status=$?

if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
