"""Hash a file's code. Runs store these digests, so the method must never change."""

import ast
import functools
import hashlib

from runner.store.provenance import CodeFile


@functools.lru_cache(maxsize=4096)
def digest(file: CodeFile) -> str:
    """A digest of `file`. Comments, docstrings and layout do not count, unless it is not valid Python."""
    try:
        code = _without_prose(ast.parse(file.content)).encode()
    except (SyntaxError, ValueError, RecursionError):
        code = file.content
    return hashlib.sha256(code).hexdigest()[:16]


def _without_prose(tree: ast.Module) -> str:
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [s for s in body if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))]
    return ast.unparse(tree)
