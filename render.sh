#!/usr/bin/env bash
# Sets up, records a real run and renders its lesson into out/LESSON/.
# Usage: ./render.sh [LESSON|all] [options of `tracereel render`]
set -euo pipefail
cd "$(dirname "$0")"
source scripts/setup.sh

lessons=(offload dataloader compare pipeline paging)

# Sets `model` to GPT-2 with those budgets, or else to the toy, which chooses its own.
choose_model() {
    model=(openai-community/gpt2 "$@")
    if ! python scripts/fetch_model.py "${model[0]}"; then
        echo "Using the built-in toy model in place of ${model[0]}." >&2
        model=(toy)
    fi
}

# Records `tracereel COMMAND...` and renders it into out/FOLDER/.
film() {
    local folder=out/$1
    shift
    tracereel "$@" -o "$folder/run.jsonl"
    tracereel render "$folder/run.jsonl" -o "$folder" ${options[@]+"${options[@]}"}
}

# Records `tracereel COMMAND...` twice, with each of two sets of options, and renders both into out/FOLDER/.
film_both() {
    local folder=out/$1 first=$2 second=$3
    shift 3
    tracereel "$@" $first -o "$folder/first.jsonl"
    tracereel "$@" $second -o "$folder/second.jsonl"
    tracereel render "$folder/first.jsonl" "$folder/second.jsonl" -o "$folder" ${options[@]+"${options[@]}"}
}

lesson_offload() {
    choose_model --gpu 256MB --cpu 128MB
    film offload offload "${model[@]}"
}

lesson_compare() {
    choose_model --gpu 256MB
    # One thread computes, which leaves the emulated link a core of its own.
    OMP_NUM_THREADS=1 film_both compare/prefetch "--prefetch 0" "--prefetch 1" offload "${model[@]}" --cpu 0 --link 3GB/s
    setup accelerate
    film_both compare/accelerate "--engine accelerate" "" offload "${model[@]}" --cpu 0
    choose_model --gpu 360MB
    film_both compare/policies "--policy lru" "--policy farthest" offload "${model[@]}" --cpu 0
}

lesson_dataloader() {
    local four="--batch-size 3 --ranks 4"
    film dataloader/none shard --samples 12 $four --deal none
    film dataloader/batches shard --samples 22 $four
    film dataloader/shuffled shard --samples 22 $four --shuffle --epochs 2
    film dataloader/dispatched shard --samples 24 $four --dispatch
}

lesson_pipeline() {
    # Placed by size alone, GPT-2's first stage would hold only the embedding, and have next to nothing to do.
    choose_model --placement 5,4,4,1
    local run=(pipeline "${model[@]}" --stages 4 --microbatches 8)
    film pipeline/1f1b "${run[@]}"
    film_both pipeline/schedules "--schedule gpipe" "--schedule 1f1b" "${run[@]}"
}

lesson_paging() {
    film paging table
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
