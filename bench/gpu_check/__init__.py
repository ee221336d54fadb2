"""The checks in the bundle that scripts/gpu-check packs."""
