import pytest

NATIVE = "command: ls\nmounts: {/data: null}"


def test_a_path_fills_the_mount_that_expects_it_or_adds_one(plan, samples):
    planned = plan(samples["beaker"], mounts=["/input/=.", "/extra=.:rw"])
    count, add = planned.each("mounts")
    assert count["/input"] == {"source": str(plan.folder)} and "/input" not in add
    assert count["/extra"] == add["/extra"] == {"source": str(plan.folder), "writable": True}
    assert planned.missing == ""
    plan.keeps_in_native_form(planned)


def test_a_part_of_a_container_is_enough_and_is_writable_like_it(plan, samples):
    assert "--mount /mnt/corpus=LOCAL" in plan(samples["amulet"]).missing
    planned = plan(samples["amulet"], mounts=["/mnt/corpus/train=."])
    assert planned.missing == "" and planned.jobs[0]["mounts"]["/mnt/corpus/train"]["writable"]


def test_a_local_path_that_is_not_there_is_listed(plan):
    assert f"{plan.folder}/absent does not exist" in plan(NATIVE, mounts=["/data=absent"]).missing


def test_a_recipe_reads_through_its_mounts(plan):
    planned = plan("recipe: gpt2\nconfig: {data: {train: /data/a.txt}}", mounts=["/data=."])
    assert planned.job["config"]["data"]["train"] == f"{plan.folder}/a.txt"
    plan.keeps_in_native_form(planned)


def test_a_result_mount_makes_its_job_needed(plan):
    planned = plan("jobs: [{name: a}, {name: b, mounts: {/in: {result: a}}}]\ncommand: ls")
    assert planned.each("needs") == [[], ["a"]]


@pytest.mark.parametrize(
    ("mount", "cause"),
    [
        ("/input", "--mount takes PATH=LOCAL"),
        ("team/book=.", "Did you mean 'team/books'?"),
        ("/output=.", "holds results that another job reads"),
        ("/=.", "absolute path below /"),
    ],
)
def test_wrong_options(plan, samples, mount, cause):
    assert cause in plan.refuses(samples["beaker"], mounts=[mount])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("command: ls\nmounts: {data: here}", "job.yaml:2: a mount needs an absolute path"),
        ("command: ls\nmounts: {/a: {source: b, output: true}}", "only one of source"),
        ("command: [ls, <run:outptu>]", "Did you mean 'output'?"),
        ("command: ls <run:output>", "pass it through `env:`"),
    ],
)
def test_wrong_native_files(plan, text, cause):
    assert cause in plan.refuses(text)
