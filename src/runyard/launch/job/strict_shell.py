"""Rewrites the text after `bash -c`, so that a failure of any line or stage of a pipe is the shell's own.

`set -eo pipefail` does most of it. It blames a writer whose reader closed early, reaches into sourced files,
and overlooks the left of `&&` and background jobs, so those places get calls of the functions below.
The calls go within the lines, which keeps the line numbers of the shell's messages. It also overlooks most
substitutions, which substitutions.py sees to.

The shell may stand behind a wrapper such as `env`, `timeout` or `conda run`. A writer is excused if it dies
of SIGPIPE or of Python's uncaught BrokenPipeError, which the job's hook makes known. Where `sh` has
no `pipefail`, bash runs a text that has a pipe.
"""

import itertools
import os
import re
import shlex
from typing import TYPE_CHECKING

from runyard.base.pulse import WATCH_VARIABLE
from runyard.launch.job.shell_places import Places, on_one_line
from runyard.launch.job.shell_syntax import CHAINS, PLACE, ShellText, operators, stage_before, word_nodes
from runyard.launch.job.substitutions import TELL, may_fail, with_substitutions_first
from runyard.spec.shell_quoting import find_shell_text

if TYPE_CHECKING:
    from tree_sitter import Node

_SHELLS = ("bash", "sh", "dash")
_NEEDS_PARSING = re.compile(r"[|&]|\bsource\s|(?<!\S)\.\s|sh\s+[-<]")
_HAS_PARTS = re.compile(r"[|&;`\n]|[$<>]\(")
_HAS_PIPE = re.compile(r"""(?<!\|)\|(?!\|)|\beval "?\$(?!\()""")  # a variable may hold one
_SUBSHELLS = ("subshell", "command_substitution", "process_substitution", "pipeline")
_STAND_IN = "bash --posix -O xpg_echo"  # for Debian's sh, which has no pipefail
_OPTIONS = "set -e; if (set -o pipefail) 2>/dev/null; then set -o pipefail; fi; "
# Each comes before those that it calls.
_FUNCTIONS = {
    # 141 is a death by SIGPIPE. The hook in python_hook/ gives Python's BrokenPipeError that code too.
    "_runyard_writer": (
        "set -- $? \"${1-}\"; _runyard_stage=$2; trap 'exit 0' PIPE; "
        "trap 'case $? in 0) ;; 141) exit 0;; "
        '*) _runyard_note stage "$_runyard_stage";; esac\' EXIT; return $1'
    ),
    "_runyard_check": "return $?",
    TELL: "case $?,$- in 0,*|141,*) ;; *e*) kill -USR2 $$;; esac",
    "_runyard_relax": "_runyard_flags=$-; set +e; ! _runyard_has_pipefail || set +o pipefail",
    "_runyard_restore": (
        "set -- $?; case $_runyard_flags in *e*) set -e;; esac; "
        "! _runyard_has_pipefail || set -o pipefail; return $1"
    ),
    "_runyard_has_pipefail": "(set -o pipefail) 2>/dev/null",
    # The first argument of these names the variable that lists a shell's jobs.
    "_runyard_started": (
        '_runyard_own $1; eval "$1=\\"\\${$1-} $! \\"; _runyard_place_$!=\\${_runyard_place-}"'
    ),
    "_runyard_wait": (
        '_runyard_own $1; eval "_runyard_list=\\${$1-}"; _runyard_of=$1; _runyard_code=0; shift; '
        '[ $# != 0 ] && _runyard_all= || { _runyard_all=1; eval "set -- $_runyard_list"; }; '
        "for _runyard_job; do wait $_runyard_job || _runyard_failed $? $_runyard_all || _runyard_code=$?; "
        'case $_runyard_list in *" $_runyard_job "*) '
        '_runyard_list="${_runyard_list%% $_runyard_job *}${_runyard_list#* $_runyard_job }";; esac; done; '
        'eval "$_runyard_of=\\$_runyard_list"; [ -z "$_runyard_all" ] || wait; return $_runyard_code'
    ),
    # A job in the background inherits the list, and cannot wait for those on it.
    "_runyard_own": (
        "set -- $1 ${BASHPID:-$(exec sh -c 'echo $PPID')}; "
        'eval "[ \\"\\${$1_owner-}\\" = $2 ] || $1= $1_owner=$2"'
    ),
    # The supervisor sees to the jobs that still run.
    "_runyard_end": (
        '_runyard_code=$?; eval "set -- ${_runyard_jobs-}"; for _runyard_job; do kill -0 $_runyard_job '
        "2>/dev/null || wait $_runyard_job || _runyard_failed $? 1 || _runyard_code=$?; done; "
        "return $_runyard_code"
    ),
    # A job that the text itself may have killed is excused, unless its status was asked for.
    "_runyard_failed": (
        '[ $1 -gt 128 ] && [ -n "${2-}" ] && [ -n "${_runyard_kills-}" ] && return; case $_runyard_job in '
        '*[!0-9]*) ;; *) eval "_runyard_place=\\${_runyard_place_$_runyard_job-}";; esac; '
        "_runyard_note place; return $1"
    ),
    PLACE: 'set -- $? "$1"; _runyard_place=$2; _runyard_note place; return $1',
    # It writes over the last note, since to empty a file first is slow.
    "_runyard_note": (
        'printf "%s\\n" "${_runyard_place-}" "${2-}" 2>/dev/null 1<>"${_runyard_notes:-/dev/null/}-$1" || :'
    ),
}


def strictly(argv: list[str]) -> list[str]:
    """The same arguments, unless they give a shell its text with `-c`."""
    if (found := find_shell_text(argv)) is None or found[0] not in _SHELLS:
        return argv
    shell, at = found
    return [*argv[:at], _strict_text(argv[at], shell, notes_places=True), *argv[at + 1 :]]


def _strict_text(text: str, shell: str, *, notes_places: bool) -> str:
    places = Places(text) if notes_places and _HAS_PARTS.search(text) else None
    is_marked = places is not None and places.marked != text
    body = with_substitutions_first(places.marked if places else text)
    if _NEEDS_PARSING.search(text):
        body = _Rewriter(body).result(inner_notes_places=notes_places and not is_marked)
    # Other shells keep `set -e` inside a substitution by themselves.
    functions = "shopt -s inherit_errexit 2>/dev/null || :; " if re.search(r"\$\(|`", text) else ""
    if shell != "bash" and re.search(r"\bcd\b", text):  # bash reads it by itself
        functions += '[ -z "${RUNYARD_PROJECT_FOLDERS-}" ] || . "$RUNYARD_HOOK/startup.sh"; '
    if places is not None and is_marked:
        body = places.filled(body)
        functions += f"_runyard_notes=${{{WATCH_VARIABLE}:-/dev/null}}/shell-${{RANK-0}}; "
    if TELL in body:
        functions += "trap 'echo \"runyard: a command in <(...) or >(...) failed.\" >&2; exit 1' USR2; "
    for name, code in _FUNCTIONS.items():
        if name in body + functions:
            functions += f"{name}() {{ {code}; }}; "
            functions += f"export -f {name}; " * ("export -f" in text)  # the text's own functions call it
    if not _HAS_PIPE.search(text):
        return f"{functions}set -e; {body}"
    strict = f"{functions}set -e -o pipefail; {body}"
    if shell == "bash":
        return strict
    stand_in = f'exec {_STAND_IN} -c {shlex.quote(strict)} "$0" "$@"'
    return f"(set -o pipefail) 2>/dev/null || {stand_in}; {strict}"


class _Rewriter(ShellText):
    def result(self, *, inner_notes_places: bool) -> str:
        self._inner_notes_places = inner_notes_places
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
                self.insert(
                    writer.start_byte, f" ( _runyard_writer {shlex.quote(self._shown(writer))} && :; "
                )
                self.insert(node.start_byte, " ) ")
        elif self.words(node)[:1] in (["source"], ["."]):
            self.insert(node.start_byte, "{ _runyard_relax; ")
            self.edits.insert(0, (node.end_byte, node.end_byte, "; _runyard_restore; }"))
        elif node.type == "command":
            self._tighten_inner_shell(node)

    def _shown(self, stage: "Node") -> str:
        """As it was typed, more or less. Nothing for one that is allowed to fail."""
        text = re.sub(r"\$\{_runyard_\d+\}", "$(...)", on_one_line(self.text_of(stage)))
        return "" if "_runyard_" in text or may_fail(stage) else text

    def _check_chain(self, chain: "Node") -> None:
        """In front of `&&` the shell overlooks every failure, also of a function's or a loop's inner lines.

        So `a && b` becomes `a; _runyard_check && b`, unless `a` only asks a question, as `[ -f x ]` does.
        """
        start, is_split = chain.start_byte, False
        for operator in operators(chain):
            stage = stage_before(operator)
            is_question = self.asks(start) or self.asks(stage.start_byte)
            if operator.type == "&&" and not is_question and not may_fail(stage):
                self.insert(operator.start_byte, "; _runyard_check ")
                is_split = True
            start = (operator.next_sibling or operator).start_byte
        if is_split and chain.next_sibling is not None and chain.next_sibling.type == "&":
            self.insert(chain.start_byte, "{ ")
            self.insert(chain.end_byte, f"{self.ending(chain)}}}")

    def _tighten_inner_shell(self, command: "Node") -> None:
        nodes, words = word_nodes(command), self.words(command)
        if words[:1] and words[0] in _SHELLS and words[1:2] in ([], ["-s"]):
            self._tighten_input(command, nodes[0])
        if (found := find_shell_text(words)) is None or found[0] not in _SHELLS:
            return
        shell, at = found
        node, word = nodes[at], words[at]
        if node.type == "raw_string" or (node.type == "string" and not re.search(r"[$`\\]", word)):
            strict = _strict_text(word[1:-1], shell, notes_places=self._inner_notes_places)
            self.edits.append((node.start_byte, node.end_byte, shlex.quote(strict)))
            return
        # The text is not wholly known until it runs.
        self.insert(node.start_byte, shlex.quote(_OPTIONS))
        if node.type == "string":
            self.edits.append((node.start_byte, node.end_byte, self._strict_string(node)))
        self._give_pipefail(next(one for one in nodes if os.path.basename(self.text_of(one)) == shell), word)

    def _strict_string(self, string: "Node") -> str:
        """Of a text in double quotes. A plain word stands for each expansion while it is rewritten."""
        values = [child for child in string.named_children if child.type != "string_content"]
        edges = [string.start_byte + 1, *(at for one in values for at in one.byte_range), string.end_byte - 1]
        text = ""
        for count, (start, end) in enumerate(itertools.pairwise(edges)):
            part = os.fsdecode(self.source[start:end])
            if count % 2:  # the grammar counts the spaces before an expansion as its own
                text += part.removesuffix(part.lstrip()) + f"_runyard_value{count // 2}_"
            else:
                text += re.sub(r'\\(?:\n|([$`"\\]))', r"\1", part)
        strict = shlex.quote(_strict_text(text, "bash", notes_places=False))
        return re.sub(
            r"_runyard_value(\d+)_",
            lambda found: f"'\"{self.text_of(values[int(found[1])]).lstrip()}\"'",
            strict,
        )

    def _tighten_input(self, command: "Node", name: "Node") -> None:
        """A here-document or a here-string that the shell reads as its program."""
        whole = (
            command.parent if command.parent and command.parent.type == "redirected_statement" else command
        )
        for redirection in (*command.children, *whole.children * (whole != command)):
            body = redirection.named_children[-1] if redirection.type == "herestring_redirect" else None
            body = next((part for part in redirection.children if part.type == "heredoc_body"), body)
            if body is not None:
                self.insert(
                    body.start_byte, _OPTIONS if body.type == "heredoc_body" else shlex.quote(_OPTIONS)
                )
                self._give_pipefail(name, self.text_of(body))

    def _give_pipefail(self, name: "Node", text: str) -> None:
        own = self.text_of(name)
        if os.path.basename(own) != "bash" and _HAS_PIPE.search(text):
            choice = f"$({own} -c 'set -o pipefail' 2>/dev/null </dev/null && echo {own} || echo {_STAND_IN})"
            self.edits.append((name.start_byte, name.end_byte, choice))

    def _handles_a_job(self, node: "Node") -> bool:
        """As `wait -n || ...` does. Nothing says which job that was, so the text is left to check them."""
        words = self.words(node)
        return (
            words[:1] == ["wait"] and any(word.startswith(("-n", "%")) for word in words) and may_fail(node)
        )

    def _track_background_jobs(self) -> None:
        """A bare `wait` forgets how the jobs ended, and one with several numbers tells only of the last."""
        starts = [
            node
            for node in self.nodes
            if node.type == "&" and node.parent is not None and node.parent.type != "binary_expression"
        ]
        if not starts or any(map(self._handles_a_job, self.nodes)):
            return
        if re.search(rb"\bp?kill", self.source):
            self.edits.insert(0, (0, 0, "_runyard_kills=1; "))
        for node in starts:
            job = node.prev_sibling
            if job is not None and operators(job, ("|", "|&")) and not operators(job):
                # Once such a job has ended, bash remembers only its last stage.
                self.edits.insert(0, (job.start_byte, job.start_byte, "( trap 'kill $!' TERM; "))
                self.insert(node.start_byte, " & wait $! ) ")
            self.insert(node.end_byte, f" _runyard_started {_job_list(node)}; ")
        for node in self.nodes:
            words = self.words(node)
            if words[:1] == ["wait"] and not any(word.startswith("-") for word in words):
                name = word_nodes(node)[0]
                self.edits.append((name.start_byte, name.end_byte, f"_runyard_wait {_job_list(node)}"))
        self.insert(len(self.source), "\n_runyard_end")


def _job_list(node: "Node") -> str:
    """Each subshell has its own, since it cannot wait for its parent's jobs."""
    while node.parent is not None and node.parent.type not in _SUBSHELLS:
        node = node.parent
    if node.parent is None:
        return "_runyard_jobs"
    return f"_runyard_jobs{(node if node.parent.type == 'pipeline' else node.parent).start_byte}"
