"""Rewrites the text after `bash -c`, so that a failure of any line or stage of a pipe is the shell's own.

`set -eo pipefail` does most of it. It blames a writer whose reader closed early, reaches into sourced files,
and overlooks the left of `&&` and background jobs, so those places get calls of the functions below.
The calls go within the lines, which keeps the line numbers of the shell's messages. It also overlooks most
substitutions, which substitutions.py sees to.

The shell may stand behind a wrapper such as `env`, `timeout` or `conda run`. A writer is excused if it dies
of SIGPIPE or of Python's uncaught BrokenPipeError, which `python -I` and `-E` hide. A text that uses `wait
PID` checks its jobs itself. Where `sh` has no `pipefail`, bash runs a text that has a pipe.
"""

import re
import shlex
from typing import TYPE_CHECKING

from runyard.launch.job.shell_syntax import CHAINS, ShellText, operators, stage_before, word_nodes
from runyard.launch.job.substitutions import FORGIVE, TELL, with_substitutions_first
from runyard.spec.shell_quoting import find_shell_text

if TYPE_CHECKING:
    from tree_sitter import Node

_SHELLS = ("bash", "sh", "dash")
_NEEDS_PARSING = re.compile(r"[|&]|\bsource\s|(?<!\S)\.\s|sh\s+-")
_SUBSHELLS = ("subshell", "command_substitution", "process_substitution", "pipeline")
_FUNCTIONS = {
    # 141 is a death by SIGPIPE. The hook in python_hook/ gives Python's BrokenPipeError that code too.
    "_runyard_writer": "set -- $?; trap 'exit 0' PIPE; trap '[ $? != 141 ] || exit 0' EXIT; return $1",
    "_runyard_check": "return $?",
    FORGIVE: "set -- $?; case $- in *e*) return $1;; esac",
    TELL: "case $?,$- in 0,*|141,*) ;; *e*) kill -USR2 $$;; esac",
    "_runyard_relax": "_runyard_flags=$-; set +e; ! _runyard_has_pipefail || set +o pipefail",
    "_runyard_restore": (
        "set -- $?; case $_runyard_flags in *e*) set -e;; esac; "
        "! _runyard_has_pipefail || set -o pipefail; return $1"
    ),
    "_runyard_has_pipefail": "(set -o pipefail) 2>/dev/null",
    "_runyard_wait": (
        "set -- 0; for _runyard_job in ${_runyard_jobs-}; do "
        "wait $_runyard_job || _runyard_excuse $? || set -- $?; done; _runyard_jobs=; wait; return $1"
    ),
    # The supervisor sees to the jobs that still run.
    "_runyard_end": (
        "set -- $?; for _runyard_job in ${_runyard_jobs-}; do kill -0 $_runyard_job 2>/dev/null || "
        "wait $_runyard_job || _runyard_excuse $? || set -- $?; done; return $1"
    ),
    "_runyard_excuse": '[ $1 -gt 128 ] && [ -n "${_runyard_kills-}" ] || return $1',
}


def strictly(argv: list[str]) -> list[str]:
    """The same arguments, unless they give a shell its text with `-c`."""
    if (found := find_shell_text(argv)) is None or found[0] not in _SHELLS:
        return argv
    shell, at = found
    return [*argv[:at], _strict_text(argv[at], shell), *argv[at + 1 :]]


def _strict_text(text: str, shell: str) -> str:
    body = with_substitutions_first(text)
    body = _Rewriter(body).result() if _NEEDS_PARSING.search(text) else body
    # Other shells keep `set -e` inside a substitution by themselves.
    functions = "shopt -s inherit_errexit 2>/dev/null || :; " if re.search(r"\$\(|`", text) else ""
    if shell != "bash" and re.search(r"\bcd\b", text):  # bash reads it by itself
        functions += '[ -z "${RUNYARD_PROJECT_FOLDERS-}" ] || . "$RUNYARD_HOOK/startup.sh"; '
    if TELL in body:
        functions += "trap 'echo \"runyard: a command in <(...) failed.\" >&2; exit 1' USR2; "
    for name, code in _FUNCTIONS.items():
        if name in body + functions:
            functions += f"{name}() {{ {code}; }}; "
    if not re.search(r"(?<!\|)\|(?!\|)", text):
        return f"{functions}set -e; {body}"
    strict = f"{functions}set -e -o pipefail; {body}"
    if shell == "bash":
        return strict
    # Debian's sh has no pipefail, so bash stands in for it.
    stand_in = f'exec bash --posix -O xpg_echo -c {shlex.quote(strict)} "$0" "$@"'
    return f"(set -o pipefail) 2>/dev/null || {stand_in}; {strict}"


class _Rewriter(ShellText):
    def result(self) -> str:
        for node in self.nodes:
            self._visit(node)
        self._track_background_jobs()
        return self.edited()

    def _visit(self, node: "Node") -> None:
        if node.type in CHAINS and node.parent is not None and node.parent.type not in CHAINS:
            self._check_chain(node)
        if node.type in ("|", "|&") and node.parent is not None and node.parent.type == "pipeline":
            writer = stage_before(node)
            if self.words(writer)[:1] != ["jobs"]:  # which would find none in a subshell
                self.insert(writer.start_byte, " ( _runyard_writer && :; ")
                self.insert(node.start_byte, " ) ")
        elif self.words(node)[:1] in (["source"], ["."]):
            self.insert(node.start_byte, "{ _runyard_relax; ")
            self.edits.insert(0, (node.end_byte, node.end_byte, "; _runyard_restore; }"))
        elif node.type == "command":
            self._tighten_inner_shell(node)

    def _check_chain(self, chain: "Node") -> None:
        """`a && b` fails if `a` does, unless `a` only asks a question, as `[ -f x ]` does."""
        joints = operators(chain)
        if any(operator.type == "||" for operator in joints):
            return
        if chain.parent == self.root and chain.next_sibling is None:
            return  # its status is the shell's
        start = chain.start_byte
        for operator in joints:
            places = (start, stage_before(operator).start_byte)
            if not any(map(self.asks, places)):
                self.insert(start, "{ ")
                self.insert(chain.end_byte, f"{self.ending(chain)}_runyard_check; }}")
                return
            start = (operator.next_sibling or operator).start_byte

    def _tighten_inner_shell(self, command: "Node") -> None:
        nodes = word_nodes(command)
        if (found := find_shell_text(words := self.words(command))) is None or found[0] not in _SHELLS:
            return
        shell, at = found
        node, word = nodes[at], words[at]
        if node.type == "raw_string" or (node.type == "string" and not re.search(r"[$`\\]", word)):
            self.edits.append((node.start_byte, node.end_byte, shlex.quote(_strict_text(word[1:-1], shell))))
        else:  # the text is not known until it runs
            options = "set -e; if (set -o pipefail) 2>/dev/null; then set -o pipefail; fi; "
            self.insert(node.start_byte, shlex.quote(options))

    def _track_background_jobs(self) -> None:
        """A bare `wait` forgets how the jobs ended. A text that waits for them by number sees to that."""
        own = [node for node in self.nodes if not _is_in_subshell(node)]
        starts = [
            node
            for node in own
            if node.type == "&" and node.parent is not None and node.parent.type != "binary_expression"
        ]
        waits = [node for node in own if self.words(node)[:1] == ["wait"]]
        if not starts or any(len(self.words(node)) > 1 for node in waits):
            return
        if re.search(rb"\bp?kill", self.source):
            self.edits.insert(0, (0, 0, "_runyard_kills=1; "))
        for node in starts:
            self.insert(node.end_byte, ' _runyard_jobs="${_runyard_jobs-} $!"; ')
        self.edits += [(node.start_byte, node.end_byte, "_runyard_wait") for node in waits]
        self.insert(len(self.source), "\n_runyard_end")


def _is_in_subshell(node: "Node") -> bool:
    parent = node.parent
    while parent is not None and parent.type not in _SUBSHELLS:
        parent = parent.parent
    return parent is not None
