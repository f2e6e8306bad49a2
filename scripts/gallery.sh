#!/usr/bin/env bash
# Records the sample traces in assets/ anew, and renders the gallery from them. It needs GPT-2 from the Hub.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh
setup

gpt2=(openai-community/gpt2 --gpu 256MB)
tracereel offload "${gpt2[@]}" --cpu 128MB -o assets/offload.jsonl
# One thread computes, which leaves the emulated link a core of its own, as a real link needs none.
OMP_NUM_THREADS=1 tracereel offload "${gpt2[@]}" --cpu 0 --link 3GB/s --prefetch 0 -o assets/on-demand.jsonl
OMP_NUM_THREADS=1 tracereel offload "${gpt2[@]}" --cpu 0 --link 3GB/s --prefetch 1 -o assets/prefetch.jsonl
tracereel shard --samples 22 --batch-size 3 --ranks 4 --shuffle --epochs 2 -o assets/dataloader.jsonl
tracereel pipeline openai-community/gpt2 --stages 4 --microbatches 8 --placement 5,4,4,1 -o assets/pipeline.jsonl
tracereel table -o assets/paging.jsonl

for lesson in offload dataloader pipeline paging; do
    tracereel render "assets/$lesson.jsonl" -o out/gallery
done
tracereel render assets/on-demand.jsonl assets/prefetch.jsonl -o out/gallery
cp out/gallery/*.mp4 out/gallery/*.png out/gallery/offload.gif assets/
