#!/usr/bin/env bash
# What a user with no checkout does: installs the command from the packaged crates and from a git
# URL, and builds a crate on the packaged core alone. The git URL has only what is committed.
set -euo pipefail

root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Unoptimised, and beside the root workspace, whose dependencies are built already.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}
export CARGO_PROFILE_DEV_DEBUG=false

# Installing builds every package, so they are not verified here as well.
cargo package --quiet --locked --allow-dirty --no-verify --target-dir "$scratch/packaged" --workspace \
  --exclude shardlock-spec --exclude shardlock-tests --exclude shardlock-driver-double
cp examples/adam-state*.toml core/examples/toy_trainer.rs "$scratch"
cd "$scratch"

# The unpacked crates stand in for a registry's.
mkdir crates
for crate in packaged/package/*.crate; do tar --extract --file "$crate" --directory crates; done
command=$(echo crates/shardlock-[0-9]*)
version=${command#crates/shardlock-}
stand_in() { echo "$1.path = '$scratch/crates/$1-$version'"; }
{
  echo '[patch.crates-io]'
  for crate in crates/shardlock-[a-z]*; do stand_in "$(basename "$crate" "-$version")"; done
} >packaged.toml

# Two verdicts, from a model whose shape is built in.
try() {
  [ "$("$1" --version)" = "shardlock $version" ]
  HF_HUB_OFFLINE=1 "$1" check adam-state-fixed.toml >/dev/null
  local status=0
  HF_HUB_OFFLINE=1 "$1" check adam-state.toml >report || status=$?
  [ $status = 1 ]
  grep '^fails: gpu-over-budget in step 2$' report
}

cargo install --quiet --debug --locked --config packaged.toml --root from-crates --path "$command"
try from-crates/bin/shardlock

cargo install --quiet --debug --locked --root from-git --git "file://$root" shardlock
try from-git/bin/shardlock

mkdir -p outside/src
mv toy_trainer.rs outside/src/main.rs
cd outside
cat >Cargo.toml <<TOML
[package]
name = "outside"
edition = "2024"

[dependencies]
shardlock-core = "$version"

[patch.crates-io]
$(stand_in shardlock-core)
TOML
cargo run --quiet | tail -n 1 | grep '^refused as '

# What gets linked, with its features. A list of what is allowed also stops what nobody foresaw.
cargo tree --edges normal,no-proc-macro --prefix none --format '{p} {f}' >linked
grep --quiet '^shardlock-core ' linked
allowed='outside|shardlock-core|byteorder|cobs|crc|crc-catalog|hash32|heapless|postcard|serde|serde_core|stable_deref_trait|thiserror'
if grep -vE "^($allowed) " linked || grep -E '[ ,](std|alloc)(,| |$)' linked; then
  echo "shardlock-core alone must not bring in the lines above"
  exit 1
fi
