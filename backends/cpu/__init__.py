"""The "cpu" device: SIMD machine code through llvmlite, one row a lane."""
