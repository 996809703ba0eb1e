#!/usr/bin/env bash
# The hardware lane on two nodes of a Slurm cluster. Submit it from a checkout that the nodes share:
#
#     make STACK=/opt/amazon/efa
#     sbatch --partition=YOURS ci/examples/hardware.sbatch
#
# The nodes must reach each other by ssh with no password. They are exclusive because a card counts everyone's traffic.
#SBATCH --job-name=srdlab
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --time=02:00:00
#SBATCH --output=srdlab-%j.log
set -euo pipefail
cd "$SLURM_SUBMIT_DIR"

HOSTS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | paste -sd,)
export HOSTS RESULTS=build/hardware-$SLURM_JOB_ID STACK=${STACK-/opt/amazon/efa}
exec ci/lanes/hardware
