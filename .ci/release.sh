# Sourced by the steps that compare this checkout with the first release.

RELEASE=063fcc09ba59cd0c5abefe3a3651b58537bf8d9e
if ! git cat-file -e "$RELEASE^{commit}" 2>/dev/null; then
  echo "This step reads the released commit. In a shallow clone, run: git fetch --unshallow" >&2
  return 1
fi
