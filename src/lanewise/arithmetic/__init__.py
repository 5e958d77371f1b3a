"""Each generation's arithmetic, written once as vector code. docs/fidelity.md has the rules in words."""
