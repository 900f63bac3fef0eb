# Sourced by the steps that hold a crate to its promised API.

. "$(dirname "${BASH_SOURCE[0]}")/cache.sh" || return
. "$(dirname "${BASH_SOURCE[0]}")/release.sh" || return
API_TOOL=$(realpath "$(dirname "${BASH_SOURCE[0]}")/api/Cargo.toml")

# The name of the package whose manifest is on standard input.
package_name() { sed -n 's/^name = "\(.*\)"/\1/p;T;q'; }

# The release's public-api.txt for a package, whichever folder it was in then. A newer package has none.
released_api() {
  local file manifest
  for file in $(git ls-tree -r --full-tree --name-only "$RELEASE" | grep '/public-api\.txt$'); do
    manifest=$(git show "$RELEASE:${file%/*}/Cargo.toml")
    if [ "$(package_name <<<"$manifest")" = "$1" ]; then git show "$RELEASE:$file"; fi
  done
}

# Builds the docs of the crates in the given folders. Each must keep all that it had in the release,
# and match its public-api.txt. UPDATE_API=1 rewrites those files, and excuses nothing in the release.
compare_api() {
  local folder name json packages=() crates=() status=0
  json_of() { echo "${CARGO_TARGET_DIR:-target}/doc/${1//-/_}.json"; }
  list_api() {
    cargo run --quiet --locked --manifest-path "$API_TOOL" --target-dir "$SHARDLOCK_CI_CACHE/api" -- "$@"
  }
  for folder; do
    name=$(package_name <"$folder/Cargo.toml")
    packages+=(--package "$name")
    crates+=("$(json_of "$name")")
  done
  # Only rustdoc is told that it may use an unstable flag, so no dependency is built again.
  RUSTDOC=$(dirname "$API_TOOL")/rustdoc RUSTDOCFLAGS='--deny warnings' \
    cargo doc --quiet --locked --no-deps --lib "${packages[@]}" || return
  for folder; do
    name=$(package_name <"$folder/Cargo.toml")
    json=$(json_of "$name")
    released_api "$name" >"$json.released" || return
    if ! list_api keeps "$json.released" "$json" "${crates[@]}"; then
      echo "$name breaks programs that were written against the release."
      status=1
    fi
    list_api list "$json" "${crates[@]}" >"$json.txt" || return
    [ -z "${UPDATE_API:-}" ] || cp "$json.txt" "$folder/public-api.txt"
    if ! diff --new-file --unified=0 "$folder/public-api.txt" "$json.txt"; then
      echo "The API of $name has changed. If that is meant, record it with UPDATE_API=1."
      status=1
    fi
  done
  return $status
}
