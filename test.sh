#!/usr/bin/env bash
# Sets up and runs the tests. Arguments go to pytest: `./test.sh -m slow` runs the long ones.
set -euo pipefail
cd "$(dirname "$0")"
source scripts/setup.sh
setup dev
exec python -m pytest -q "$@"
