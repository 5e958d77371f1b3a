"""LLVM's assembly syntax. Each piece is printed and parsed in one place, so that the two stay inverse."""
