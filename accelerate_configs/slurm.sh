#!/usr/bin/env bash
# From the repository's root: sbatch accelerate_configs/slurm.sh examples/train.py --dataset rows.jsonl --bf16
#SBATCH --job-name=context-parallel
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# All the memory of each node, which --exclusive alone does not grant.
#SBATCH --mem=0
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Each node expands $SLURM_NODEID itself. With more nodes than the config's cp_size fills, the rest become replicas.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file "${CONFIG:-accelerate_configs/two_nodes.yaml}" \
  --num_machines "$SLURM_NNODES" \
  --num_processes "$((SLURM_NNODES * ${SLURM_GPUS_ON_NODE:-8}))" \
  --main_process_ip "$first_node" \
  "$@"
