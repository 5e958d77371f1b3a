"""Encodings, the assembler and the rules for wait states."""
