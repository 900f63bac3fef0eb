"""The GPU bundle's runner. docs/gpu-bundle.md is its manual."""
