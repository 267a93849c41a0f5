#!/usr/bin/env bash
# Any coach command on several hosts, from a checkout on a file system that they share:
#
#     sbatch examples/slurm.sbatch sft --pretrain MODEL --data rows.jsonl --strategy fsdp --output runs/sft
#
# Give --output: a requeued job runs the same command, and so resumes. Ask for one task for each GPU.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=4
# All the memory of each host. On hosts that you share, ask for what --dry_run reports.
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The seconds that the ranks get for their checkpoint before the time limit. Keep `grace` the same.
#SBATCH --signal=B:USR1@300
set -euo pipefail
grace=300
max_restarts=50 # or a job whose time limit leaves room for no step would be requeued for ever

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

requeue() {
    if ((${SLURM_RESTART_COUNT:-0} < max_restarts)); then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "not requeued, after $max_restarts restarts: submit the job again to go on" >&2
    fi
}

# Slurm requeues a job that it pre-empts, but not one that runs out of time.
timer=
stop_ranks() {
    scancel --signal=TERM "$SLURM_JOB_ID" || true # this reaches the ranks, and not this script
    { sleep $((grace - 10)) && requeue; } &       # for ranks that do not end in time
    timer=$!
}
trap stop_ranks USR1
trap : TERM # the ranks get that signal too, and this script waits for their checkpoint

# Slurm starts the ranks itself, since torchrun would kill them 30 seconds after a SIGTERM. When one rank dies, --wait
# leaves the others the time to save what they can. Unbound, a rank can prepare the data on all the job's cores.
srun --wait="$grace" --cpu-bind=none --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec .venv/bin/python -m coach "$@"' coach "$@" &
ranks=$!
while kill -0 "$ranks" 2>/dev/null; do # a signal ends `wait` early
    wait "$ranks" || true
done
status=0
wait "$ranks" || status=$?

if [[ $timer ]]; then
    kill "$timer" 2>/dev/null || true
    ((status == 0)) || requeue
fi
exit "$status"
