#!/usr/bin/env bash
# Sets up, records a real run and renders its lesson into out/LESSON/.
# Usage: ./render.sh [LESSON|all] [options of `tracereel render`]
set -euo pipefail
cd "$(dirname "$0")"
source scripts/setup.sh

lessons=(offload)

lesson_offload() {
    local model=openai-community/gpt2 budgets="--gpu 256MB --cpu 128MB"
    if ! python scripts/fetch_model.py "$model"; then
        echo "Using the built-in toy model in place of $model." >&2
        model=toy budgets=""
    fi
    tracereel offload "$model" $budgets -o out/offload/offload.jsonl
    tracereel render out/offload/offload.jsonl -o out/offload "$@"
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

setup
for lesson in "${lessons[@]}"; do
    "lesson_$lesson" "$@"
done
