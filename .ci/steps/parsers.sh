#!/usr/bin/env bash
# The trainers' own parsers read generated command lines as we do, and launch/keys has their keys.
# `UPDATE_KEYS=1` rewrites those lists; `cargo test published` then names each key with no row.
set -euo pipefail
. .ci/trainers.sh

trl=$(environment vllm)
swift=$(environment swift)
verl=$(environment verl)
trinity=$(environment trinity)
cargo build --quiet -p shardlock -p shardlock-launch --example settings
reader=$(realpath "${CARGO_TARGET_DIR:-target}/debug/examples/settings")
root=$PWD
scripts=$root/.ci/parsers
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# The imports warn of every kernel that a CPU lacks.
quietly() {
  local log
  log=$(mktemp -p "$scratch")
  "$@" 2>"$log" || { cat "$log" >&2 && return 1; }
}

(quietly "$trl" "$scripts/flags.py" "$reader" trl && quietly "$swift" "$scripts/flags.py" "$reader" ms-swift) &
flags=$!
status=0
quietly "$verl" "$scripts/overrides.py" "$reader" || status=1
quietly "$verl" "$scripts/names.py" verl || status=1
quietly "$trinity" "$scripts/names.py" trinity || status=1
wait $flags || status=1
[ $status = 0 ]

[ -z "${UPDATE_KEYS:-}" ] || cp ./*.txt "$root/launch/keys"
for list in "$root"/launch/keys/*.txt; do
  diff --unified=0 "$list" "$(basename "$list")"
done
