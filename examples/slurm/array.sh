#!/bin/bash
#SBATCH --job-name=squares
#SBATCH --time=02:00:00
#SBATCH --mem=200M
#SBATCH --output=logs/%A_%a.out

echo "$((SLURM_ARRAY_TASK_ID ** 2))"
