import pytest


def task(*lines):
    return "tasks:\n- name: a\n  image: {docker: x}\n" + "".join(f"  {line}\n" for line in lines)


def test_sample(plan, samples):
    count, add = plan(samples["beaker"]).jobs
    assert (count["command"], count["env"]["VERBOSE"]) == (["python", "count.py", "--rate", "3e-4"], "true")
    assert (count["resources"]["gpus"], count["resources"]["memory"]) == (1, 2 << 30)
    assert (add["needs"], add["mounts"]) == (["count"], {"/counts": {"result": "count"}})


def test_v1_in_any_order(plan):
    first, last = plan("""
        tasks:
          - name: last
            dependsOn: [{parentName: first}]
            spec: {dockerImage: x, args: [./go, 1], env: {A: on}, requirements: {cpu: 0.5, memory: 1024m}}
          - name: first
            spec:
              image: y
              datasetMounts: [{datasetId: old, containerPath: /in}, {datasetId: new, containerPath: /in/}]
    """).jobs
    assert (first["name"], first["mounts"]) == ("first", {"/in": {"dataset": "new"}})
    assert (last["needs"], last["mounts"], last["command"], last["env"]["A"]) == (
        ["first"],
        {},
        ["./go", "1"],
        "on",
    )
    assert (last["resources"]["cpus"], last["resources"]["memory"]) == (0.5, 1 << 30)


@pytest.mark.parametrize(("written", "seconds"), [("15m", 900), ("'90'", 90), ("3000000000", 3)])
def test_timeouts(plan, written, seconds):
    assert plan(task(f"timeout: {written}")).job["resources"]["time"] == seconds


def test_arguments_go_to_the_command_after_the_dashes(plan):
    text = task("arguments: [--rate, 2]")
    assert plan(text).job["command"] is None and "something to run" in plan(text).missing
    assert plan(text, command=["./train"]).job["command"] == ["./train", "--rate", "2"]
    assert "would not be used" in plan.refuses(task("command: [ls]"), command=["./train"])


def test_a_templates_value_cannot_change_the_file(plan, monkeypatch):
    monkeypatch.setenv("WORDS", "a, b]: 'c' # d")
    monkeypatch.setenv("GPUS", "2")
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    job = plan(
        task("command: [echo, {{ .Env.WORDS }}, {{.Env.HF_TOKEN}}]", "resources: {gpuCount: {{.Env.GPUS}}}")
    ).job
    assert (job["command"], job["resources"]["gpus"]) == (["echo", "a, b]: 'c' # d", "<secret:HF_TOKEN>"], 2)


def test_unset_variables_and_parameters_are_asked_for(plan):
    text = task("command: [echo, '{{.Parameter.rate}}']", "resources: {gpuCount: {{.Env.ABSENT_ONE}}}")
    assert "the variable ABSENT_ONE, which job.yaml:5 uses" in plan(text).missing
    assert "rate=VALUE" in plan(text).missing
    swept = plan(text, sweeps=["rate=1,2"])
    assert swept.each("command") == [["echo", "1"], ["echo", "2"]] and "rate" not in swept.missing


def test_secrets_come_from_the_submitter(plan, monkeypatch):
    text = task("command: [ls]", "envVars: [{name: KEY, secret: team-key}]")
    assert "the secret TEAM_KEY" in plan(text).missing
    monkeypatch.setenv("TEAM_KEY", "made-up-value")
    assert (plan(text).job["env"]["KEY"], plan(text).missing) == ("<secret:TEAM_KEY>", "")


def test_braces_survive_in_the_native_form(plan):
    planned = plan(
        task("command: [fill, '--pattern={word}', '{a:b}', '{{c}}']").replace("name: a", "name: a{b}")
    )
    assert planned.job["command"] == ["fill", "--pattern={word}", "{a:b}", "{{c}}"]
    plan.keeps_in_native_form(planned)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (task("datasets: [{mountPath: /a, source: {result: a}}]"), "tasks wait for each other"),
        (task("datasets: [{mountPath: /a, source: {result: b}}]"), "needs the task 'b'"),
        (
            task("datasets: [{mountPath: a, source: {beaker: b}}]"),
            "job.yaml:4: tasks.datasets.mountPath should",
        ),
        (task("datasets: [{mountPath: /a, source: {beaker: b, weka: c}}]"), "exactly one of"),
        (task("datasets: [{mountPath: /a, subPath: ../b, source: {beaker: b}}]"), "must stay inside"),
        (task("timeout: 3600"), "nanoseconds when it has no unit; for seconds, write 3600s"),
        (task("command: python a.py"), "should be a list of words"),
        (task("resources: {gpuCount: many}"), "job.yaml:4: tasks.resources.gpuCount is wrong"),
        (task("{{if .Env.A}}"), "job.yaml:4: of Go's templates"),
        (task() + task()[7:], "job.yaml:4: two tasks are named 'a'"),
        ("version: v3\n" + task(), "version cannot be 'v3'"),
    ],
)
def test_mistakes(plan, text, cause):
    assert cause in plan.refuses(text)
