#!/usr/bin/env bash
# Sets up, records a real run and renders its lesson into out/LESSON/.
# Usage: ./render.sh [LESSON|all] [options of `tracereel render`]
set -euo pipefail
cd "$(dirname "$0")"
source scripts/setup.sh

lessons=(offload dataloader)

lesson_offload() {
    local model=openai-community/gpt2 budgets="--gpu 256MB --cpu 128MB"
    if ! python scripts/fetch_model.py "$model"; then
        echo "Using the built-in toy model in place of $model." >&2
        model=toy budgets=""
    fi
    film offload offload "$model" $budgets
}

# Records `tracereel COMMAND...` and renders it into out/FOLDER/.
film() {
    local folder=out/$1
    shift
    tracereel "$@" -o "$folder/run.jsonl"
    tracereel render "$folder/run.jsonl" -o "$folder" ${options[@]+"${options[@]}"}
}

lesson_dataloader() {
    local four="--batch-size 3 --ranks 4"
    film dataloader/none shard --samples 12 $four --deal none
    film dataloader/batches shard --samples 22 $four
    film dataloader/shuffled shard --samples 22 $four --shuffle --epochs 2
    film dataloader/dispatched shard --samples 24 $four --dispatch
}

choice=offload
if [ $# -gt 0 ] && [[ $1 != --* || $1 == --help ]]; then
    choice=$1
    shift
fi
if [ "$choice" != all ]; then
    if ! declare -F -- "lesson_$choice" >/dev/null; then
        echo "Usage: ./render.sh [LESSON|all] [--quality preview|hd|4k], where LESSON is one of: ${lessons[*]}" >&2
        exit 2
    fi
    lessons=("$choice")
fi

options=("$@")
setup
for lesson in "${lessons[@]}"; do
    "lesson_$lesson"
done
