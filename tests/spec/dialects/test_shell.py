import random
import subprocess
from pathlib import Path

import pytest

from runyard.base.errors import UserError
from runyard.spec.dialects.shell import Word, read_launch_script
from runyard.spec.pasted import read_text

ENVIRON = {"HOME": "/home/some one", "SET": "a  b", "EMPTY": "", "N": "4", "FILE": "dir/sub/name.tar.gz"}
ARGUMENTS = ["first", "two words", ""]
RUN_SH_FLAGS = [
    *("--tpu", ""),
    *("--model_dir", "gs://danbooru-euw4a/runs/gpt-2/run0-117m-tensorflow"),
    *("--restore_dir", "gs://danbooru-euw4a/models/gpt-2/117M", "--restore_trainable_variables", "true"),
    *("--params", "117M.json", "--num_cores", "128", "--dataset", "gs://dota-euw4a/data/tensorflow.tok16"),
]

WORDS = r"""
plain|'a  $SET'|"a  $SET"|$SET|x${SET}y|"$EMPTY"|$EMPTY|''|""|$UNSET|"$UNSET"|a\ b|"\$N \" \\ \n"|\$N
\'|"it's"|é東
"$@"|$@|"$*"|$*|"x$@y"|$1x|"$2"|${2}|"$3"|$#
"$4"|"$N $N"|" $N "|"$N  ${N}  $((N))"|"a$"|a=b|--x=$SET|--y="$SET"
${UNSET:-a b}|"${UNSET:-a b}"|${UNSET:-"a b"}|${UNSET:-'a b'}|${EMPTY:-d}
${EMPTY-d}|${UNSET-d}|${SET:+--on}
${UNSET:+--on}|${EMPTY+e}|${UNSET:-$N}|${UNSET:-${EMPTY:-z}}|${N:+--n "$SET"}|${4:-1e-4}|${UNSET:-gs://b/x}|${N:?}
${FILE##*/}|${FILE#*/}|${FILE%.*}|${FILE%%.*}|${FILE/a/A}|${FILE//a/}|${#FILE}|${UNSET:--1}|${UNSET:-}
$((N*2+1))|$(( ($N - 11) / 2 ))|$((-7 % N))|$(dirname $FILE)|"$(basename "$FILE")"|gs://b/*.tfrecords
"""
WORDS = [word for line in WORDS.strip().splitlines() for word in line.split("|")]

SCRIPTS = [
    *(f"python t.py {word} end" for word in WORDS),
    'python t.py ~/data "~/data" a~b',
    "python t.py --a 1 \\\n  --b\\\n2 \"c\\\nd\" 'e\\\nf' \\\n\t--g # comment",
    'python t.py "two\n  lines" " " "$N\n$N"',
    'a=1 b="$a 2"; c=$b; c+=3; d=~/x; python t.py $a "$b" "$c" "$d"',
    'a=1; a=2 python t.py $a; echo "$a" >&2',
    ': "${A:=x y}" ${B=2}; unset N; python t.py "$A" $B $N',
    'set -eu -o pipefail; shift; python t.py "$@"',
    'set -- a "b c"; shift 5; python t.py "$@" $#',
    'set --; python t.py "$@" "$*"',
    'x=(--a "b c" $SET\n # note\n z); x+=(e); y=();'
    'python t.py "${x[@]}" ${#x[@]} ${x[1]} $x "${x[*]}" "${y[@]}"',
    "a=1 b=2 # two\nif true; then c=3 d=4\nfi\ne=5 f=6\nexport g=7\npython t.py $a $b $c $d $e $f $g",
    "f() { python t.py $a; }; a=1; a=2 f",
    'run="python t.py --a"; $run 1',
    "python t.py a 2>&1 b",
    "true && python t.py a 2>&1 b | cat",
    "a=1; (a=2); a=3 | true; { b=$a; }; python t.py $a $b",
    "export A=1 B; declare -r C=2; readonly D=3; python t.py $A $B $C $D",
    "if [ $N = 1 ]; then a=1; elif [ $N = 2 ]; then a=2;"
    "elif [ $N = 4 ]; then a=4; else a=5; fi; python t.py $a",
    "if false; then a=1; elif false; then a=2; else a=3; fi; python t.py $a",
    "case $1 in a|b) x=1;; fi*) x=2;; *) x=3;; esac;"
    "case $N in '*') y=1;; [0-9]) y=2;; esac; python t.py $x $y",
    'a=0; f() { local a=$1; b=$a; return 0; b=9; }; f 7; main() { python t.py $a $b "$@"; }; main "$2" z',
    "exec python t.py a\npython t.py b",
    "python t.py a; exit; python t.py b",
    "exec 2>&1; cd / && python t.py $PWD $(pwd) || exit 1",
    "a=1; while [ $# -gt 5 ]; do a=2; shift; done; python t.py $a $1",
    *(
        f"{test} && a=yes || a=no; python t.py $a"
        for test in (
            *(
                "[ -z $UNSET ]",
                "[ -n $UNSET ]",
                '[ -n "$UNSET" ]',
                '[ ! -z "$SET" ]',
                "[ $EMPTY ]",
                "! test $N",
            ),
            *('[ "$1" != first ]', "[ $1 == f* ]", "[[ $1 == f* ]]", '[[ $1 == "f*" ]]', "[[ -n $UNSET ]]"),
            *("[ $N -ge 4 ]", '[ "$#" -lt 3 ]', '[ -n "$N" -a "$1" = x ]', "[ $N = 1 -o $N = 4 ]"),
            *("[[ -z $SET || $N -eq 4 && ! -z $1 ]]", "[[ $N != $N ]]", '[ "x$EMPTY" = x ]'),
        )
    ),
]


def read(text, environ=ENVIRON, arguments=ARGUMENTS):
    return read_launch_script(text, Path("run.sh"), environ, arguments)


def flags(script):
    return [word.text for word in script.flags]


@pytest.fixture(scope="module")
def bash(tmp_path_factory):
    """What real bash passes to a stand-in for Python."""
    folder = tmp_path_factory.mktemp("bin")
    (folder / "python").write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    (folder / "python").chmod(0o755)
    for tool in ("cat", "dirname", "basename"):
        (folder / tool).symlink_to(Path("/usr/bin", tool))

    def run(text):
        command = ["/bin/bash", "--norc", "-c", text, "run.sh", *ARGUMENTS]
        env = {**ENVIRON, "PATH": str(folder)}
        done = subprocess.run(command, env=env, cwd=folder, capture_output=True)
        return done.stdout.decode().split("\0")[1:-1]

    return run


@pytest.mark.parametrize("text", SCRIPTS)
def test_agrees_with_bash(bash, text):
    assert flags(read(text)) == bash(text)


@pytest.mark.slow
def test_words_joined_at_random_agree_with_bash_or_are_refused(bash):
    generator, followed = random.Random(0), 0
    for _ in range(300):
        first, second, third = (
            "".join(generator.choices(WORDS, k=generator.randint(1, 3))) for _ in range(3)
        )
        text = f'v={first}\npython t.py {second} $v "$v" {third}'
        try:
            found = flags(read(text))
        except UserError:
            continue
        assert found == bash(text), text
        followed += 1
    assert followed > 250


@pytest.mark.parametrize("name", ["originals/run.sh", "pasted/run.sh.txt"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_run_sh(shared, name, newline):
    text = read_text(shared / "formats" / name).text.replace("\n", newline)
    script = read(text, {}, ["--more", "x y"])
    assert (script.program, script.wrapper) == ("main_gpt2.py", ["python3", "-m", "pdb", "-c", "continue"])
    assert flags(script) == [*RUN_SH_FLAGS, "--more", "x y"]
    assert {name: word.text for name, word in script.env.items()} == {
        "TPU_NAME": "tpu-v3-128-euw4a-50",
        "TPU_CORES": "128",
    }
    lines = text.splitlines()
    assert lines[script.line - 1].startswith("exec python3")
    assert lines[script.flags[9].line - 1] == "params=117M.json"
    assert any("without $TPU_HOST" in note for note in script.notes)

    with_host = read(text, {"TPU_HOST": "proxy", "TPU_NAME": "mine"}, [])
    assert (flags(with_host), with_host.env["TPU_NAME"].text) == (RUN_SH_FLAGS, "mine")
    assert not any("TPU_HOST" in note for note in with_host.notes)


@pytest.mark.parametrize(
    "start",
    [
        "t.py",
        "exec /opt/env/bin/python3.11 -u -W ignore t.py",
        "python -m pdb -c continue t.py",
        "torchrun --standalone --master_port $RANDOM --nproc_per_node=8 t.py",
        "python -m torch.distributed.launch --nnodes 2 t.py",
        "time srun -N 2 accelerate launch --config_file a.yaml t.py",
        "nohup uv run deepspeed t.py",
        "$(which python) t.py",
        "[ -f data ] || python prepare.py; [ -d out ] || exit 1; python t.py",
        "python -m pip install x; python -c 'print(1)'; python t.py",
    ],
)
def test_wrappers(start):
    script = read(f"{start} -m other.py > log 2>&1 &\nwait")
    assert (script.program, flags(script)) == ("t.py", ["-m", "other.py"])


@pytest.mark.parametrize("start", ["python -m", "python -um", "torchrun --nnodes 1 -m"])
def test_modules(start):
    script = read(f"{start} pack.train --a")
    assert (script.program, flags(script)) == ("pack.train", ["--a"])


def test_exports_folder_lines_and_notes():
    script = read(
        "export A=1 STAMP=$(date)\nB=2 C=3\nexport B\nmkdir -p out\npython prepare.py\n"
        'cd "$(dirname "$0")/sub" || exit 1\nD=4 env E=5 python t.py --c \\\n $C $1\nexport LATE=1'
    )
    assert script.env == {"A": Word("1", 1), "B": Word("2", 2), "D": Word("4", 7), "E": Word("5", 7)}
    assert script.flags == [Word("--c", 7), Word("3", 2), Word("first", None)]
    assert script.directory == Path("sub").absolute()
    assert script.notes == [
        "run.sh:1: STAMP is not exported, since `$(date)` would have to be run.",
        "run.sh:4: `mkdir` is not run.",
        "run.sh:5: only the last Python command is used.",
        "run.sh:7: what comes before t.py is left out; runyard starts the processes.",
    ]


UNFOLLOWED = [
    ("x=$(date)", "would have to be run"),
    ("x=`hostname`; x=a$x", "would have to be run"),
    ("x=$RANDOM", "set by the running shell"),
    ("x=${FILE:1:2}", "does not follow"),
    ("x=$((2**3))", "does not follow"),
    ("x=({a,b})", "does not follow"),
    ("x=1; if [ -f data ]; then x=2; fi", "decided by running"),
    ("x=1; grep -q a b && x=2", "`grep` would have to be run"),
    ("x=1; case $(uname) in Linux) x=2;; esac", "would have to be run"),
    ("x=1; y=1; for i in 1 2; do x=$y; y=$i; done", "loops"),
    ("x=1; while true; do x=2; test -e f && break; x=1; done", "loops"),
    ("x=1; f() { [ -d a ] && return; x=2; }; f", "decided by running"),
    ("x=1; ((x++))", r"\(\( \)\)"),
    ("x=1; read x", "`read`"),
    ("x=1; source settings.sh", "may set any variable"),
    ("export $(cat .env)", "may set any variable"),
    ("declare -i x=1+1", "declare -i"),
    ('[ -n "$x" ] || { echo no; exit 1; }', r"unless \$x is set"),
    ('usage() { exit 2; }; if [ -z "$x" ]; then usage; fi', r"unless \$x is set"),
    (': "${x:?say where}"', r"needs \$x"),
]


@pytest.mark.parametrize(("lines", "reason"), UNFOLLOWED)
def test_what_cannot_be_followed_matters_only_to_flags_that_need_it(lines, reason):
    with pytest.raises(UserError, match=f"^run.sh:2: .*{reason}.*on line 4"):
        read(f"#!/bin/bash\n{lines}\nz=1\npython t.py $x")
    assert flags(read(f"#!/bin/bash\n{lines}\nz=1\npython t.py $z $N")) == ["1", "4"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", " starts no Python program"),
        ("\nfor lr in 1 2; do python t.py; done", ":2: .*loops"),
        ("\nif [ -d a ]; then exec python a.py; fi\npython b.py", ":2: .*decided by running"),
        ('python a.py\neval "$CMD"', ":2: `eval`"),
        ("\n[ $# -lt 9 ] && exit 1\npython t.py", ":2: the script ends here"),
        ("python t.py --a 1 \\ \n --b 2", ":2: `--b` starts a command"),
        ('a=1\npython t.py "open', ":2: .*shell syntax"),
        ("a=1\nb=2\nif true; then\npython t.py", ":3: .*shell syntax"),
        ("IFS=,\npython t.py $SET", ":2: .*IFS"),
        ("f() { f; }; f", ": .*nested too deeply"),
        ("a=xx\n" + "a=$a$a; " * 60 + "python t.py $a", ":2: .*too long"),
        ("a=(" + "x" * 999 + ")\n" + 'a+=("${a[@]}"); ' * 60 + 'python t.py "${a[@]}"', ":2: .*too long"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals(text, message):
    with pytest.raises(UserError, match=f"^run.sh{message}"):
        read(text)


def test_nothing_is_executed(tmp_path):
    marker = tmp_path / "ran"
    read(f"touch {marker}; x=$(touch {marker}); echo > {marker}; python t.py > {marker}")
    assert not marker.exists()


@pytest.mark.slow
def test_any_text_gives_a_result_or_a_user_error():
    generator, results = random.Random(1), 0
    seeds = SCRIPTS[len(WORDS) :] + [f"{lines}\npython t.py $x" for lines, _ in UNFOLLOWED]
    splinters = [
        *"\"'`$\\{}()[]<>|&;#=!*~\n \0\udc92",
        "<<E\n",
        "${",
        "$((",
        "[[ ",
        "fi",
        "done",
        "esac",
        "9" * 30,
    ]
    for _ in range(3000):
        text = "\n".join(generator.choices(seeds, k=2))
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(text) + 1)
            text = text[:at] + generator.choice(["", *splinters]) + text[at + generator.choice([0, 1, 5]) :]
        try:
            results += bool(read(text).line)
        except UserError as error:
            assert str(error).startswith("run.sh")
    assert results > 500
