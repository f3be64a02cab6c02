"""The disk cache of compiled libraries. A hit imports neither the compiler nor LLVM."""
