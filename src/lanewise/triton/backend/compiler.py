"""Triton wants a compiler from every back end. This one accepts no target, which leaves them all to Triton's own."""

from triton.backends.compiler import BaseBackend


class NoCompiler(BaseBackend):  # type: ignore[misc]
    hash = parse_options = add_stages = load_dialects = get_module_map = None

    @staticmethod
    def supports_target(target: object) -> bool:
        return False
