#!/usr/bin/env bash
# Checks the TLA+ model exhaustively, and replays its state graph against the machine.
set -euo pipefail
. .ci/cache.sh

version=0.24.11
cache=$SHARDLOCK_CI_CACHE/tla-$version
# Its own release profile takes minutes longer to build than it saves.
[ -x "$cache/bin/tla" ] || cargo install --quiet tla-checker --version "$version" --locked \
  --bin tla --root "$cache" --config profile.release.lto=false \
  --config profile.release.codegen-units=16 --config profile.release.opt-level=1 \
  --config 'profile.release.package."*".opt-level=0'
cargo build --quiet -p shardlock-spec
replay="${CARGO_TARGET_DIR:-target}/debug/shardlock-spec"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# check FOCUS [WAIVED RULE]
check() {
  [ "$1" = ranks ] && module=Ranks || module=Shardlock
  "$cache/bin/tla" "spec/$module.tla" -c "Focus=\"$1\"" -c "Waived={${2:+\"$2\"}}" \
    --max-depth 1000 --export-dot "$work/graph.dot" --dot-mode full >"$work/log" 2>&1
}

fail() {
  cut -c 1-300 "$work/log" | tail -n 60
  echo "spec: $1"
  exit 1
}

for focus in placement update checkpoint rollout tickets chunks pause async roles adapter ranks; do
  check "$focus" || fail "the model is wrong under the focus $focus"
  printf '%s: ' "$focus"
  "$replay" "$module" "$work/graph.dot" | tee -a "$work/reached"
done

# Every rule has refused something, but for the two that are about sizes and not about an order.
for rule in $(sed -n 's/^    name: "\(.*\)",$/\1/p' core/src/rules/*.rs); do
  [[ $rule = indivisible || $rule = ledger-mismatch ]] || grep -qE " $rule( |$)" "$work/reached" ||
    fail "no focus reaches $rule"
done

# Without any one of these rules, the checker must find a way to break the invariant.
while read -r focus rule invariant; do
  check "$focus" "$rule" && fail "nothing goes wrong without $rule"
  grep -qE "\b$invariant\b.* violated" "$work/log" || fail "$invariant holds without $rule"
  echo "without $rule, $invariant is violated"
done <<'VARIANTS'
placement unsharded-reload NeverWhole
placement not-resident Sound
placement undefined-weights Sound
update lost-update Sound
rollout stale-rollout Sound
tickets stale-kv Sound
tickets copy-in-flight Exclusive
tickets gpu-over-budget Fits
tickets host-over-budget Fits
chunks not-resident Sound
pause paused-trainer Sound
pause stale-backup Sound
async generation-in-flight Sound
async redundant-move Sound
roles wrong-role Sound
adapter wrong-adapter Sound
adapter mode-conflict Sound
ranks ranks-diverge NoHang
VARIANTS

# A model that is safe and still not the machine must fail the replay.
check placement phase-order || fail "the model is wrong without phase-order"
"$replay" "$module" "$work/graph.dot" >"$work/log" 2>&1 && fail "the replay missed a difference"
grep -q 'the model has "ok", and core "phase-order"' "$work/log" || fail "the replay is broken"
echo "without phase-order, the replay fails"
