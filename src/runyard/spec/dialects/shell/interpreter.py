"""Walks a script's statements as the shell would, but starts nothing."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tree_sitter import Node

from runyard.spec.dialects.shell.conditions import bracket_test, posix_test
from runyard.spec.dialects.shell.expansion import Expander
from runyard.spec.dialects.shell.python_command import PythonCommand, find_python
from runyard.spec.dialects.shell.syntax import Source, Span, statements
from runyard.spec.dialects.shell.variables import (
    ARGUMENTS,
    CannotFollow,
    Field,
    Unknown,
    Value,
    Variables,
    Word,
    known,
    text_of,
)

Status = bool | Unknown
"""Whether a statement succeeds."""

_MOST_STEPS = 100_000
_SILENT = {
    "echo",
    "printf",
    ":",
    "true",
    "wait",
    "sleep",
    "trap",
    "shopt",
    "ulimit",
    "umask",
    "break",
    "continue",
}
_TAKEN_TO_SUCCEED = {"mkdir", "cp", "mv", "rm", "ln", "touch", "chmod", "module", "conda", "pip", "pip3"}
_ONLY_ACTIVATES = re.compile(r"activate|conda|mamba|bashrc|profile")


@dataclass(frozen=True)
class Launch:
    line: int
    command: PythonCommand
    variables: Variables  # as they were then; their `doubt` says that it may not run


class Stop(Exception):
    """The script ends here."""

    def __init__(self, line: int) -> None:
        self.line = line


class Refusal(Exception):
    """Nothing past this point can be followed."""

    def __init__(self, line: int, reason: str) -> None:
        self.line, self.reason = line, reason


class _Return(Exception):
    def __init__(self, status: Status) -> None:
        self.status = status


class Follower:
    def __init__(self, source: Source, variables: Variables) -> None:
        self.source = source
        self.variables = variables
        self.launches: list[Launch] = []
        self.notes: dict[tuple[int, str], None] = {}
        self._functions: dict[str, Node] = {}
        self._locals: list[dict[str, Value | None]] = []  # for each function being called, what it has hidden
        self._lasting_doubt: Unknown | None = None  # from a `return` that may have been taken
        self._trailing: dict[int, list[Node]] = {}  # by a command's end: its words after a redirection
        self._steps = 0

    @property
    def _expander(self) -> Expander:
        return Expander(self.source, self.variables)

    def run(self, nodes: list[Node]) -> Status:
        status: Status = True
        for node in statements(nodes):
            self._steps += 1
            if self._steps > _MOST_STEPS:
                raise Refusal(self.source.line(node), f"the script takes more than {_MOST_STEPS:,} steps")
            try:
                status = self._statement(node)
            except CannotFollow as error:
                status = error.unknown
        return status

    def _statement(self, node: Node) -> Status:
        children, line = node.children, self.source.line(node)
        match node.type:
            case "command":
                return self._command(node)
            case "variable_assignment":
                return self._assign([node])
            case "declaration_command":
                return self._declare(node)
            case "unset_command":
                for name in map(self.source.text, children[1:]):
                    self.variables.assign(name, ())
                return True
            case "test_command":
                return bracket_test(node, self._expander)
            case "negated_command":
                return not status if isinstance(status := self.run(children), bool) else status
            case "list":
                left, right = statements(children)
                is_and = any(child.type == "&&" for child in children)
                return self._choose([left], [right], [], runs_on=is_and)
            case "if_statement":
                return self._if(children)
            case "elif_clause":  # with the clauses after it
                return self._if(children + _siblings_after(node))
            case "case_statement":
                return self._case(node)
            case "for_statement" | "while_statement" | "c_style_for_statement":
                return self._loop(node)
            case "function_definition":
                self._functions[self.source.text(statements(children)[0])] = statements(children)[1]
                return True
            case "redirected_statement":
                return self._redirected(node)
            case "pipeline" | "subshell":
                for part in [[child] for child in children] if node.type == "pipeline" else [children]:
                    with self._subshell():
                        self.run(part)
                return Unknown(line, "the result of these commands is known only by running them")
            case "compound_statement" if children[0].type == "((":
                return self._change_by_arithmetic(node)
            case "compound_statement" | "variable_assignments" | "else_clause" | "do_group":
                return self.run(children)
        raise Refusal(line, "runyard does not follow this kind of statement")

    def _if(self, children: list[Node]) -> Status:
        kinds = [child.type for child in children] + ["fi"]
        then = kinds.index("then")
        end = next(at for at, kind in enumerate(kinds) if kind in ("elif_clause", "else_clause", "fi"))
        status = self._choose(children[:then], children[then:end], statements(children[end : end + 1]))
        return True if status is False and not statements(children[end:]) else status

    def _choose(
        self, test: list[Node], body: list[Node], otherwise: list[Node], runs_on: bool = True
    ) -> Status:
        """Run `body` if the test's status is `runs_on`, and `otherwise` if not."""
        self.variables.empty_reads = []
        status = self.run(test)
        wanted, before = list(dict.fromkeys(self.variables.empty_reads)), self.variables.copy()
        if isinstance(status, Unknown):
            with self._doubting(status):
                self.run(body)
                self.run(otherwise)
            return status
        taken, other = (body, otherwise) if status == runs_on else (otherwise, body)
        launches = len(self.launches)
        try:
            return self.run(taken) if taken else status
        except Stop as stop:
            if not wanted or len(self.launches) > launches:
                raise
            # A guard that asks for a variable. That matters only if the flags turn out to need it.
            self.variables = before
            for name in wanted:
                self.variables.assign(
                    name, Unknown(stop.line, f"the script stops here unless ${name} is set")
                )
            self._note(
                stop.line, f"the script would stop here without ${' and $'.join(wanted)}; runyard goes on."
            )
            return self.run(other) if other else not status

    def _case(self, node: Node) -> Status:
        kinds = [child.type for child in node.children]
        subject = self._expander.joined(node.children[1 : kinds.index("in")])
        items = [child for child in node.children if child.type == "case_item"]
        bodies = [item.children[[child.type for child in item.children].index(")") :] for item in items]
        try:
            if any(child.type in (";&", ";;&") for body in bodies for child in body):
                raise CannotFollow(Unknown(self.source.line(node), "this `case` falls through"))
            for item, body in zip(items, bodies, strict=True):
                patterns = self.source.spans(statements(item.children[: -len(body)]))
                if any(self._expander.matches(known(subject).text, pattern) for pattern in patterns):
                    return self.run(body)
        except CannotFollow as error:
            with self._doubting(error.unknown):
                self.run([child for body in bodies for child in body])
        return True

    def _loop(self, node: Node) -> Status:
        loop = Unknown(self.source.line(node), "runyard does not follow loops")
        *head, body = node.children
        test = head if node.type == "while_statement" else []
        if test and self.run(test) == (head[0].type == "until"):
            return True
        if node.type == "for_statement":
            self.variables.assign(self.source.text(head[1]), loop)
        elif not test:
            for part in head:
                self._change_by_arithmetic(part)
        with self._doubting(loop):
            before = None
            while before != self.variables.values:  # ends, since doubt only ever makes values unknown
                before = dict(self.variables.values)
                self.run([body, *test])
        return loop

    def _change_by_arithmetic(self, node: Node) -> Status:
        text = self.source.text(node)
        unknown = Unknown(self.source.line(node), "runyard does not follow `(( ))` and `let`")
        if re.search(r"\+\+|--|(?<![=!<>])=(?!=)", text):
            for name in re.findall(r"[A-Za-z_]\w*", text):
                self.variables.assign(name, unknown)
        return unknown

    def _redirected(self, node: Node) -> Status:
        if (body := node.child_by_field_name("body")) is None:
            return True
        redirections = [child for child in node.children if child.type == "file_redirect"]
        targets = [self.source.spans(each.children_by_field_name("destination")) for each in redirections]
        self._trailing[body.end_byte] = [part for spans in targets for span in spans[1:] for part in span]
        return self.run([body])

    def _assign(self, span: Span) -> Status:
        node = span[0]
        target, sign, *written = node.children + span[1:]
        name, line = self.source.text(target).partition("[")[0], self.source.line(node)
        value: Value = (self._expander.joined(written) if written else Word("", line),)
        if is_array := bool(written) and written[0].type == "array":
            value = tuple(self._expander.fields(self.source.spans(statements(written[0].children))))
        try:
            if target.type == "subscript" or (is_array and "]=" in self.source.text(node)):
                raise CannotFollow(
                    Unknown(line, "runyard does not follow assignments to one item of an array")
                )
            if sign.type == "+=" and isinstance(value, tuple):
                old = self.variables.get(name, line)
                if is_array:
                    value = old + value
                else:
                    value = (Word("".join(known(part).text for part in old[:1] + value), line), *old[1:])
        except CannotFollow as error:
            value = error.unknown
        self.variables.assign(name, value)
        unknowns = [value] if isinstance(value, Unknown) else [v for v in value if isinstance(v, Unknown)]
        return unknowns[0] if unknowns else True

    def _declare(self, node: Node) -> Status:
        keyword, *parts = node.children
        options = "".join(text for part in parts if (text := self.source.text(part))[:1] in "-+")
        for span in self.source.spans(statements(parts)):
            part = span[0]
            if (text := self.source.text(part))[:1] in "-+":
                continue
            is_plain = part.type == "variable_assignment" or (part.type == "variable_name" and len(span) == 1)
            if not is_plain or not (name := re.match(r"\w+", text)):
                self._run_unread(self.source.line(part), f"`{keyword.type}` with a computed name")
                continue
            if self._locals and keyword.type in ("local", "declare", "typeset") and "g" not in options:
                self._locals[-1].setdefault(name[0], self.variables.values.get(name[0]))
                if part.type == "variable_name":
                    self.variables.assign(name[0], ())
            if part.type == "variable_assignment":
                self._assign(span)
            if set(options) - set("-axrg"):
                reason = f"runyard does not follow `{keyword.type} {options}`"
                self.variables.assign(name[0], Unknown(self.source.line(part), reason))
            if keyword.type == "export" or "x" in options:
                self.variables.exported[name[0]] = None
        return True

    def _command(self, node: Node) -> Status:
        line = self.source.line(node)
        parts = [child for child in node.children if "redirect" not in child.type]
        spans = self.source.spans(parts + self._trailing.get(node.end_byte, []))
        settings = [span for span in spans if span[0].type == "variable_assignment"]
        words = self._expander.fields(spans[len(settings) :])
        if is_exec := bool(words) and text_of(words[0]) == "exec":
            del words[0]
        if not words:
            return [True, *map(self._assign, settings)][-1]
        name = text_of(words[0])
        if name in self._functions:
            return self._call(self._functions[name], words[1:], settings)
        if command := find_python(words):
            with self._subshell():
                for setting in settings:
                    self._assign(setting)
                    self.variables.exported[self.source.text(setting[0].children[0])] = None
                self.launches.append(Launch(line, command, self.variables))
            status: Status = True
        else:
            status = self._builtin(name, words[1:], node)
        if is_exec:
            self._stop(line)
        return status

    def _builtin(self, name: str, words: list[Field], node: Node) -> Status:
        line, texts = self.source.line(node), [text_of(word) for word in words]
        unknown = Unknown(line, f"`{name}` would have to be run")
        match name:
            case "exit":
                self._stop(line)
            case "return" if self._locals:
                if not self.variables.doubt:
                    raise _Return(texts == ["0"] if "".join(texts).isdigit() else unknown)
                self._lasting_doubt = self.variables.doubt
            case "test" | "[":
                return posix_test(
                    [known(word).text for word in (words if name == "test" else words[:-1])], line
                )
            case "false":
                return False
            case "shift":
                self._shift(words, unknown)
            case "set":
                if "--" in texts or (texts and texts[0][:1] not in ("-", "+")):
                    self.variables.assign(
                        ARGUMENTS, tuple(words[texts.index("--") + 1 if "--" in texts else 0 :])
                    )
            case "cd" | "pushd" | "popd":
                self._change_folder(words if name == "cd" else [], line)
            case "source" | "." | "eval":
                if _ONLY_ACTIVATES.search(self.source.text(node)) and "python" not in self.source.text(node):
                    self._note(
                        line,
                        "the script's own environment is not activated; the job uses runyard's environment.",
                    )
                else:
                    self._run_unread(line, f"`{name}`")
                    if name == "eval":
                        self.launches.append(
                            Launch(line, PythonCommand([], unknown, []), self.variables.copy())
                        )
            case "let":
                return self._change_by_arithmetic(node)
            case _ if name in ("read", "mapfile", "readarray", "getopts") or [name, *texts[:1]] == [
                "printf",
                "-v",
            ]:
                for variable in filter(str.isidentifier, [*texts, "REPLY", "OPTARG", "OPTIND"]):
                    self.variables.assign(variable, unknown)
                return unknown
            case _ if name.startswith("-"):
                raise Refusal(
                    line, f"`{name}` starts a command; does the line before lack a final backslash?"
                )
            case _ if name not in _SILENT:
                self._note(line, f"`{name}` is not run.")
                return name in _TAKEN_TO_SUCCEED or unknown
        return True

    def _shift(self, words: list[Field], unknown: Unknown) -> None:
        arguments, count = self.variables.values[ARGUMENTS], text_of(words[0]) if words else "1"
        if isinstance(arguments, Unknown):
            return
        if not re.fullmatch("[0-9]{1,9}", count) or any(isinstance(item, Unknown) for item in arguments):
            self.variables.assign(ARGUMENTS, unknown)
        elif int(count) <= len(arguments):
            self.variables.assign(ARGUMENTS, arguments[int(count) :])

    def _change_folder(self, words: list[Field], line: int) -> None:
        try:
            if len(words) != 1 or known(words[0]).text.startswith("-"):
                raise CannotFollow(Unknown(line, "runyard follows only `cd FOLDER`"))
            steps = [known(step).text for step in (*self.variables.get("PWD", line), *words)]
            self.variables.assign("PWD", (Word(posixpath.normpath(posixpath.join(*steps)), line),))
        except CannotFollow as error:
            self.variables.assign("PWD", error.unknown)

    def _call(self, body: Node, arguments: list[Field], settings: list[Span]) -> Status:
        hidden: dict[str, Value | None] = {ARGUMENTS: self.variables.values[ARGUMENTS]}
        doubts = self.variables.doubt, self._lasting_doubt
        for setting in settings:
            name = self.source.text(setting[0].children[0])
            hidden.setdefault(name, self.variables.values.get(name))
            self._assign(setting)
        self._locals.append(hidden)
        self.variables.values[ARGUMENTS] = tuple(arguments)
        try:
            status = self.run([body])
            return self._lasting_doubt or status
        except _Return as returned:
            return returned.status
        finally:
            self._locals.pop()
            self.variables.doubt, self._lasting_doubt = doubts
            self.variables.values |= {name: value or () for name, value in hidden.items()}

    def _run_unread(self, line: int, what: str) -> None:
        self.variables.forget(Unknown(line, f"{what} is not followed, and may set any variable"))
        self._note(line, f"{what} is not followed.")

    def _stop(self, line: int) -> None:
        # A branch that may launch and then stop leaves open which launch is the last, and gets refused.
        doubt = self.variables.doubt
        if not doubt or (self.launches and self.launches[-1].variables.doubt is doubt):
            raise Stop(line)
        self._note(line, "runyard assumes that the script does not stop here.")

    def _note(self, line: int, text: str) -> None:
        self.notes[line, text] = None

    @contextlib.contextmanager
    def _doubting(self, doubt: Unknown) -> Iterator[None]:
        outer = self.variables.doubt
        self.variables.doubt = outer or doubt
        try:
            yield
        finally:
            self.variables.doubt = outer or self._lasting_doubt

    @contextlib.contextmanager
    def _subshell(self) -> Iterator[None]:
        outer, self.variables = self.variables, self.variables.copy()
        try:
            with contextlib.suppress(Stop, _Return):
                yield
        finally:
            self.variables = outer


def _siblings_after(node: Node) -> list[Node]:
    siblings = node.parent.children if node.parent else [node]
    return siblings[siblings.index(node) + 1 :]
