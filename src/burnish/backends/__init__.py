"""What turns a program into code. `native` generates it with LLVM."""
