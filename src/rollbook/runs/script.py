"""Digests of an outside trainer's script, and of the user's modules that it imports."""

from collections.abc import Sequence

ENV_LITERALS = "the script's env ids"
BUDGET_LITERALS = "the script's step budget"


def script_digests() -> tuple[dict[str, str], list[str]]:
    return {}, []


def git_commit(files: Sequence[str]) -> str | None:
    return None
