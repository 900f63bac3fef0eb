#!/usr/bin/env bash
# What was written against the first release still works: its example programs build unchanged on
# today's crates, and its job files get their verdicts. The stored files that `cargo test` opens
# are still the ones that it wrote.
set -euo pipefail
. .ci/release.sh

root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

stored=(
  core/tests/formats/v1.journal core/tests/formats/v1.snapshot tests/fixtures/checkpoints-1
  job/tests/format-1 embed/worker/tests/settings-1 cli/tests/reports
)
git ls-tree -r "$RELEASE" -- "${stored[@]}" >"$scratch/stored"
while read -r _ _ hash file; do
  if [ "$(git hash-object "$file")" != "$hash" ]; then
    echo "$file is not what the release wrote. Restore it, and mend the code that reads it." >&2
    exit 1
  fi
done <"$scratch/stored"

git archive "$RELEASE" | tar --extract --directory "$scratch"
mkdir -p "$scratch/outside/src/bin"
cd "$scratch/outside"
cp ../{core,gpu,job,sim/simulator}/examples/*.rs src/bin
# No example uses `shardlock-sim`, so the one in its documentation stands in.
{
  echo 'fn main() -> Result<(), Box<dyn std::error::Error>> {'
  sed -n '/^\/\/! ```$/,/^\/\/! ```$/{/```/d;s/^\/\/! \?\(# \)\?//;p}' ../sim/src/lib.rs
  echo '}'
} >src/bin/check_and_plan.rs
cat >Cargo.toml <<TOML
[package]
name = "outside"
edition = "2024"

[workspace]

[dependencies]
shardlock-core.path = "$root/core"
shardlock-gpu.path = "$root/gpu"
shardlock-job.path = "$root/job"
shardlock-model.path = "$root/model"
shardlock-sim.path = "$root/check/compat"
shardlock-simulator.path = "$root/sim"

# As in the root workspace, whose dependencies are built already.
[profile.dev]
debug = false
package.shardlock-core.opt-level = 2
TOML
cp "$root/Cargo.lock" .

CARGO_TARGET_DIR=$(cd "$root" && realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR HF_HUB_OFFLINE=1
programs=$CARGO_TARGET_DIR/debug
cargo build --quiet --bins
"$programs/toy_trainer" | tail -n 1 | grep '^refused as '
"$programs/soak" 10000 | grep 'no property broken'
"$programs/check_and_plan"

cargo build --quiet --locked --manifest-path "$root/Cargo.toml" --workspace --bins
cd "$scratch"
for job in examples/*.toml; do
  case $job in
    */adam-state.toml) expected='fails: gpu-over-budget in step 2' ;;
    */unsharded-reload.toml) expected='fails: unsharded-reload in init' ;;
    *) expected='ok: no rule is broken, in any step' ;;
  esac
  verdict=$("$programs/shardlock" check "$job" | tail -n 1) || true
  if [ "$verdict" != "$expected" ]; then
    echo "The release's $job gives \`$verdict\`, not \`$expected\`." >&2
    exit 1
  fi
done
