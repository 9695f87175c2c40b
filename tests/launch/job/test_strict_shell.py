"""Which failures in a command for the shell are the command's, with real shells."""

import os
import subprocess
import sys

import pytest

from runyard.launch.job.shell_places import read_notes
from runyard.launch.job.strict_shell import strictly
from runyard.launch.job.variables import PYTHON_HOOK
from runyard.store.shell_places import ShellPlace


@pytest.fixture
def run(tmp_path):
    (tmp_path / "lax.sh").write_text("false\nfalse | true\nLAX=yes\n")

    def run(*argv):
        env = {**os.environ, "PYTHONPATH": PYTHON_HOOK, "PYTHONUNBUFFERED": "1", "PY": sys.executable}
        result = subprocess.run(
            strictly(list(argv)), cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60
        )
        return result.returncode, result.stdout

    return run


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize(
    "text",
    [
        "(exit 3) | tee log",
        "echo a | (cat; exit 3) | cat >log",
        "(exit 3)\necho after",
        "(exit 3); echo after",
        "(exit 3) && echo then\necho after",
        "[ -d . ] && (exit 3) && echo then # why\necho after",
        "cd . && (exit 3) 2>&1 | tee log && echo then\necho after",
        "for i in 1 2; do (exit 3) | cat; echo after; done",
        "sh <<END | cat\nexit 3\nEND\necho after",
        "(exit 3) && cat <<END\ntext\nEND\necho after",
        "x=$( (exit 3) | cat); echo after",
        "export x=$(exit 3); echo after",
        'echo "a $(exit 3)" $(true)',
        "echo `exit 3`",
        "echo $( (exit 3); echo a)",
        "echo $(echo $(exit 3))",
        "x=$(exit 3)$(true) y=$(true); echo after",
        "X=$(exit 3) env",
        "f() { local x=$(exit 3); echo after; }; f",
        "for x in $(exit 3); do echo a; done; echo after",
        "case $(exit 3) in *) echo a;; esac",
        'echo "${unset:-$(exit 3)}"',
        "echo $((1 + $(echo 1; exit 3)))",
        "true 2>&1 > $(exit 3)log; echo after",
        "cat <<END | cat\n$(exit 3)\nEND",
        "true && cat <<END\n$(exit 3)\nEND\necho after",
        "export x=$(exit 3) && echo then\necho after",
        "cd . && export x=$(exit 3) && echo then\necho after",
        "[ -d . ] && echo $(exit 3) 2>&1 | tee log\necho after",
        "false || echo $(exit 3)",
        "if true; then echo $(exit 3); fi",
        "sh -c 'echo $(exit 3)'",
        "(exit 3) & true & wait; echo after",
        "(exit 3) & sleep 0.2",
        ". ./lax.sh; (exit 3) | cat; echo after",
        "sh -c '(exit 3) | cat'; echo after",
        'code=3; bash -c "(exit $code) | cat"; echo after',
        "train() { (exit 3); echo a; }; train && echo then",
        "cd . && (sh -c 'exit 3'; echo a) && echo then",
        "{ (exit 3); echo a; } >log && echo then & wait",
        "for i in 1; do (exit 3); echo a; done && echo then; echo after",
        "(exit 3) & a=$!; true & wait $a $!; echo after",
        "(exit 3) & true & wait $!; wait; echo after",
        "( (exit 3) & true & wait ); echo after",
        "{ (exit 3) & wait; } | cat; echo after",
        "echo a | { while read x; do (exit 3) & done; wait; }; echo after",
        "(exit 3) | cat & sleep 0.2; true; wait; echo after",
        'line="(exit 3) $(printf \'\\174\') cat"; eval "$line"; echo after',
        "bash <<'END'\n(exit 3) | cat\necho a\nEND",
        "trap 'rm -f x' EXIT; x=$( (exit 3) | tee log); echo after",
        "echo a | xargs -I{} sh -c '(exit 3); echo {}' || exit 3",
        "f() { (exit 3); echo a; }; f | tee log && echo then",
        "x=$( (exit 3); echo a) && echo then",
        "[ -f x ] || (exit 3) && echo then; echo after",
        "true && (exit 3) && echo then & wait",
        'code=3; sh -c "(exit $code) | cat"; echo after',
        'code=3; sh -c "(exit $code) && echo \\"$code\\"; echo a"; echo after',
        "sh <<'END'\n(exit 3) | cat\nEND",
        "nohup sh -c '(exit 3); echo a' 2>/dev/null",
    ],
)
def test_a_failure_of_any_line_or_stage_ends_the_command(run, shell, text):
    assert run(shell, "-c", text) == (3, "")


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("yes | head -1", "y"),
        ("yes | cat | head -1 && echo b", "y b"),
        ("yes 2>&1 \\\n | head -1 >log; cat log", "y"),
        ("while :; do echo a; done | head -1", "a"),
        ('x=$(yes | head -1); echo "$x" `yes | head -1`', "y y"),
        ("if yes | grep -q y; then echo found; fi", "found"),
        ("$PY -c 'while True: print(1)' | head -1; echo b", "1 b"),
        ("$PY - <<END | head -1\nwhile True: print(1)\nEND\necho b", "1 b"),
        ("false || echo b; false | cat || echo $? | cat", "b 1"),
        ("false && echo a || echo b; echo c", "b c"),
        ("if cd nowhere && true; then echo a; else echo b; fi", "b"),
        ("[ -f x ] && echo a\necho a | grep -q b && echo b\n! true | false\necho c", "c"),
        ("set +e; false; false && true; . ./lax.sh; false; echo a", "a"),
        (". ./lax.sh && echo $LAX; true && . ./lax.sh; sh lax.sh; echo b", "yes b"),
        ("if x=$(false); then echo a; elif $(false); then echo b; else echo c $(true); fi", "c"),
        ("$(false) || echo a; echo b $(false) || true; echo $(grep x lax.sh || true) c", "a b c"),
        ('while [ -n "$(false)" ]; do :; done; [ -z "$(grep x lax.sh)" ] && echo a; ! false $(false)', "a"),
        ("f() { echo a $(false); }; if f; then echo b; fi", "a b"),
        ("set +e; true && echo a $(false) && echo b; x=$(exit 4); echo $? $(true) $(false)", "a b 4"),
        ('set +e; false; echo "$? $(echo $?)"; false; echo $(echo $?)', "1 1 1"),
        ("echo a $([ -f x ] && echo --resume) `[ -d . ] && echo b`; [ -f x ] && echo $(false); :", "a b"),
        ('a=1 b=$(echo $a) c=$(echo 2); set -- "$(echo x y)" $(echo x y); echo $b $c $#', "1 2 3"),
        ('x=a; echo ${x:-$(false)} "é $(echo "b  c" | wc -w) $(echo d)"; echo e | echo $(cat)', "a é 2 d e"),
        ("cat <<END\n$(echo a) \\$(false)\nEND\ncat <<'END'\n$(false)\nEND", "a $(false) $(false)"),
        ('echo $(\n  echo a # why\n) "$(cat <<END\nb\nEND\n)"', "a b"),
        ("sleep $(echo 60) & sleep 0.2; ps -o comm= $!; kill $!", "sleep"),
        ("sleep 60 & kill $!; wait; echo a", "a"),
        ("false & wait $! || echo a", "a"),
        ("""x="'a  b'"; sh -c "echo $x \\"\\$0\\" $(echo c) | cat; yes | head -1" é""", "a b é c y"),
        ("IFS=,; true & true & wait; true & true & [ -f x ] && true && true; echo a", "a"),
        ("while sleep 0.1; do echo a; done | cat >log & sleep 0.2; kill $!; wait; echo a", "a"),
        ("false & a=$!; true & wait $a || echo a; wait; echo b", "a b"),
        ("sleep 0.1 & (true & wait); echo a | { cat & wait; } >log; wait; echo a", "a"),
        ("f() { false; echo a; }; if f && true; then echo b; fi; [ -f x ] && f && echo c; :", "a b"),
        ("set +e; f() { return 4; }; f && echo a; echo $?", "4"),
        ("[ -f x ] && true\necho $?; set +e; f() { echo $?; }; false; f; false; echo $?", "1 1 1"),
        ("case a in a|b) true & ;; esac; echo $((6 & 3 | 8)) 'é | &&' | cat; wait", "10 é | &&"),
    ],
)
def test_early_readers_conditions_and_script_files_are_no_failures(run, shell, text, printed):
    code, output = run(shell, "-c", text)
    assert (code, output.split()) == (0, printed.split())


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("cat <(exit 3)", 1),
        (": > >(exit 3); while :; do sleep 0.05; done", 1),
        ("while read line; do :; done < <(false; echo a); echo after", 1),
        ("cat <(false | cat) | cat; echo after", 1),
        ("head -0 <(yes) <(while :; do echo a; done) >log; sleep 0.1", 0),
        ("cat <(false) || true; cat <(false || true); if cat <(false); then :; fi; set +e; cat <(false)", 0),
    ],
)
def test_a_failure_in_a_process_substitution_is_the_commands(run, text, code):
    assert run("bash", "-c", text) == (code, "")


@pytest.mark.parametrize(
    ("text", "code", "printed"),
    [
        ("time for i in 1; do (exit 3) && echo a; done; echo b", 3, ""),
        ("{ true; time for i in 1; do :; done | cat; } 2>&1 | grep -c real", 0, "1"),
        ("test-all() { return 3; }; test-all && echo a; echo b", 3, ""),
        ("bash <<< '(exit 3); echo a'", 3, ""),
        ("sleep 0.5 & wait -n; wait; echo a", 0, "a"),
        ("(exit 3) & sleep 0.1; sleep 0.5 & wait -n; wait; echo a", 3, ""),
        ("(exit 3) & sleep 0.2 & wait $(jobs -p)", 3, ""),
        ("f() { true && echo $1 | cat; :; }; export -f f; echo a | xargs bash -c 'f $0' 2>&1", 0, "a"),
        ("set +e; false | true; echo ${PIPESTATUS[0]}; : a; echo $_", 0, "1 a"),
    ],
)
def test_what_only_bash_has(run, text, code, printed):
    found, output = run("bash", "-c", text)
    assert (found, output.split()) == (code, printed.split())


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize(
    ("text", "place", "stage"),
    [
        ("echo a\nx=$(grep absent lax.sh)\necho b", "line 2: x=$(grep absent lax.sh)", ""),
        ("true; false \\\n  'é'; true", "line 1: false 'é'", ""),
        ("cd . &&\n  false &&\n  true", "line 2: false", ""),
        ("false | cat || true\necho | false $(:) | cat", "line 2: echo | false $(:) | cat", ""),
        ("false $(:) | cat", "line 1: false $(:) | cat", "false $(...)"),
        ("for i in 1; do\n if false; then :\n else false; fi\ndone >log", "line 3: false", ""),
        ("f() { true; }; trap f EXIT\ncase a in a) false;; esac", "line 2: false", ""),
        ("false a &\ntrue b &\nwait", "line 1: false a", ""),
        ("sh -c 'true; false'", "line 1: false", ""),
        ("true; sh -c 'true; false'", "line 1: sh -c 'true; false'", ""),
    ],
)
def test_the_failing_line_and_stage_are_noted(run, tmp_path, monkeypatch, shell, text, place, stage):
    monkeypatch.setenv("RUNYARD_WATCH", str(tmp_path))
    assert run(shell, "-c", text)[0] == 1
    assert read_notes(tmp_path, str) == {"0": ShellPlace(place, stage)}


def test_python_fails_by_its_own_error_or_another_broken_pipe(run):
    assert run("bash", "-c", "$PY -c 'print(1); 1 / 0' | head -1") == (1, "1\n")
    assert run("bash", "-c", "$PY -c 'raise BrokenPipeError' | cat") == (1, "")


@pytest.mark.parametrize(
    "start", ["bash -lc", "env X=1 bash -c", "/bin/sh -c", "timeout 9 bash -o nounset -c", "bash -c -x"]
)
def test_a_shell_is_found_behind_options_and_wrappers(run, start):
    assert run(*start.split(), '(exit "$1") | cat', "name", "3")[0] == 3


@pytest.mark.parametrize("words", ["bash train.sh -c a|b", "python t.py --shell bash -c a|b", "bash -c"])
def test_other_commands_stay_as_they_are(words):
    assert strictly(words.split()) == words.split()


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize("code", [0, 3])
def test_background_jobs_may_start_and_wait_for_their_own(run, shell, code):
    assert run(shell, "-c", f"f() {{ true & (exit {code}) & wait; }}; f & f & wait")[0] == code
    assert run(shell, "-c", f"for g in 1 2; do {{ (exit {code}) & true & wait; }} & done; wait")[0] == code


@pytest.mark.parametrize(
    "text",
    [
        "true 2> >(grep -v Warning >&2); sleep 0.3",
        "(sleep 0.2; false) & wait -n || true",
        "false & wait %1 || true; wait",
    ],
)
def test_a_filter_with_no_match_and_a_handled_job_are_no_failures(run, text):
    assert run("bash", "-c", f"{text}; echo on") == (0, "on\n")
