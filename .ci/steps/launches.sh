#!/usr/bin/env bash
# Checks the command against collections of real launches, where they are present.
set -euo pipefail
. .ci/python.sh

"$PYTHON" -m ruff check --quiet .ci/launches.py
"$PYTHON" -m mypy --strict --no-error-summary --cache-dir /dev/null .ci/launches.py

cargo build --quiet -p shardlock
shardlock=$(realpath "${CARGO_TARGET_DIR:-target}/debug/shardlock")

# The real pre-commit runs our hook, and the manual's, on a launch that fits and on one that fails.
"$PYTHON" -m pip install --quiet --root-user-action ignore pre-commit
"$PYTHON" -m pre_commit validate-manifest .pre-commit-hooks.yaml
repository=$(mktemp -d)
trap 'rm -rf "$repository"' EXIT
sed -n '/^repos:/,/^```/p' docs/repositories.md | sed '$d' >"$repository/.pre-commit-config.yaml"
diff <(grep -v description: .pre-commit-hooks.yaml) <(sed '1,3d; s/^ \{6\}//' "$repository/.pre-commit-config.yaml")
cp examples/grpo-verl.sh "$repository"
(
  cd "$repository"
  git init --quiet && git add .
  hook() {
    echo "flags = '--gpu $1 --from verl@0.6'" >.shardlock.toml
    PRE_COMMIT_HOME=$repository/.git/hooks-cache PATH=${shardlock%/*}:$PATH "$PYTHON" -m pre_commit run --all-files
  }
  hook h200
  if said=$(hook h100); then echo "the hook passed a launch that fails" && exit 1; fi
  grep -q '^fails  *grpo-verl.sh: a GPU is' <<<"$said"
)

launches=../shared/launches
[ -d "$launches" ] || exit 0
"$PYTHON" .ci/launches.py "$shardlock" expected "$launches/scripts"
"$PYTHON" .ci/launches.py "$shardlock" known-good "$launches/known-good.json"
