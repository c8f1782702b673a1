"""The command line and the state of git with which a run was launched."""

import logging
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.secrets import masked, redact

log = logging.getLogger(__name__)

MAX_DIFF_BYTES = 5_000_000
GIT_SECONDS = 20


@dataclass(frozen=True)
class Origin:
    """The command line, the git state and the uncommitted `diff` at the time when a command was given.

    For a cluster job, that is long before the job runs. `git` is None outside a repository.
    """

    command: str
    git: dict[str, Any] | None
    diff: str

    @classmethod
    def now(cls, project: Path) -> "Origin":
        """Capture this process's command line, and the state of the repository that holds the folder `project`."""
        program = Path(sys.argv[0])
        command = shlex.join(redact(["runner" if program.name == "__main__.py" else program.name, *sys.argv[1:]]))
        output = _git(project, "rev-parse", "--show-toplevel", "HEAD", "--abbrev-ref", "HEAD")
        found = (output or "").splitlines()
        if len(found) != 3:
            return cls(command, None, "")
        top, commit, branch = found
        diff = _diff(Path(top))
        git = {"commit": commit, "branch": "" if branch == "HEAD" else branch, "dirty": diff != "", "top": top}
        return cls(command, git, diff or "")


def _diff(top: Path) -> str | None:
    """The uncommitted changes in the repository at `top`, as a patch that `git apply` takes, or None if git fails.

    Passwords are masked in config files only, as they are in the run's own config.
    """
    plain = ["--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/", "--unified=3"]
    diff = _git(top, "diff", "HEAD", "--binary", "--submodule=short", *plain)
    if diff is None:
        log.warning("git could not list the uncommitted changes in %s, so git.diff lacks them.", top)
        return None
    patches = re.split(r"^(?=diff --git )", diff, flags=re.MULTILINE)[1:]
    kept, size = set(), 0
    for patch in sorted(patches, key=len):
        if (size := size + len(patch)) <= MAX_DIFF_BYTES:
            kept.add(patch)
    notes = [f"Left out for its size: {patch.splitlines()[0]}\n" for patch in patches if patch not in kept]
    if notes:
        log.warning("The uncommitted changes are too large, so git.diff leaves out %d of the files.", len(notes))
    safe = [_without_passwords(patch) for patch in patches if patch in kept]
    return "".join([*notes, *sorted(safe, key=lambda patch: not patch.startswith("#"))])  # git skips a preamble


def _without_passwords(patch: str) -> str:
    """If a line is masked that git would have to find in the file, the patch becomes a comment, so the rest applies."""
    lines = patch.removesuffix("\n").split("\n")
    if not re.search(r'\.(ini|cfg|conf|ya?ml|toml|env)"?$', lines[0], re.IGNORECASE) or "GIT binary patch" in lines:
        return patch
    safe = [line[:1] + masked(line[1:]) for line in lines]
    applies = all(new == old or old.startswith(("+", "@")) for new, old in zip(safe, lines, strict=True))
    return "".join(f"{'' if applies else '# '}{line}\n" for line in safe)


def _git(project: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-C", str(project), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, timeout=GIT_SECONDS, start_new_session=True, check=True)
    except subprocess.TimeoutExpired:
        log.warning("git %s gave no answer in %d s, so the run does not record it.", arguments[0], GIT_SECONDS)
        return None
    except (OSError, subprocess.SubprocessError):  # no git, no repository or no commit yet
        return None
    return done.stdout.decode(errors="surrogateescape")
