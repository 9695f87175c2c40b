"""The original beaker.yml and Jsonnet, from the command line to answers."""

import json
import shutil

import pytest
from recipes.vilbert.toy import COLOURS, vqa_split

JSONNET = "vilbert_vqa_from_huggingface.jsonnet"
SMALL = ("model.layers=1", "model.width=16", "model.heads=2", "data.regions=patches", "data.image_size=32")


@pytest.mark.slow
def test_the_original_runs_forks_and_answers(runyard, shared, site):
    originals, vqa = shared / "formats/originals", runyard.project / "vqa"
    shutil.copy(originals / "beaker.yml", runyard.project)
    shutil.copy(originals / JSONNET, site.folder)
    vqa_split(vqa, "train2014", range(6), zipped=True)
    vqa_split(vqa, "val2014", range(6, 9))
    vqa_split(vqa, "test2015", [9], zipped=True)
    mounted = sorted(vqa.rglob("*"))
    runyard.env["no_proxy"] = "127.0.0.1"
    original = ("beaker.yml", "--recipe", "vilbert", f"env.CONFIG={site.url}/{JSONNET}")
    # Both addresses that the files hold are replaced, so that nothing but loopback is asked.
    answers = (f"data.answers={site.url}/vocab.tar.gz", "data.answers_optional=true")
    words = (*original, *answers, *SMALL, "train.epochs=40", "train.eval_every=1", "resources.cpus=1")

    assert "--mount /data/vqa=LOCAL" in runyard.refuses("run", *words)
    said = runyard("run", *words, "--mount", "/data/vqa=./vqa").stderr
    assert "taken from the training data instead" in said and sorted(vqa.rglob("*")) == mounted

    (site.folder / JSONNET).unlink()
    runyard("fork", "last", "optim.lr=2e-5")
    differences = runyard.json("diff", "2")
    assert differences.pop("results")["train/loss"]
    assert differences == {"settings": {"optim.lr": [4e-5, 2e-5]}, "code": {}, "data": {}, "environment": {}}
    for number, rate in (("1", 4e-5), ("2", 2e-5)):
        folder = runyard.home / number
        assert (folder / "fetched" / JSONNET).read_bytes() == (originals / JSONNET).read_bytes()
        assert json.loads((folder / "output/config.json").read_text())["optim"]["lr"] == rate
        assert "best_validation_fscore" in json.loads((folder / "output/metrics.json").read_text())
    assert "env.OVERRIDES would have no effect" in runyard.refuses(
        "fork", "last", 'env.OVERRIDES={"random_seed":5}'
    )

    logged = runyard.json("show", "2")["metrics"]
    results = runyard.json("eval", "2", "data.test=balanced_real_test", "eval.results=out/results.json")
    assert results.pop("test/questions") == 2 and results == {name: logged[name] for name in results}
    written = json.loads((runyard.project / "out/results.json").read_text())
    assert [list(row) for row in written] == [["question_id", "answer"]] * 2
    assert [row["question_id"] for row in written] == [9000, 9001]

    shutil.move(next(vqa.glob("images/test2015/*")), runyard.project / "cat.png")
    shutil.rmtree(vqa)
    found = runyard.json("sample", "last", "--image", "cat.png", "--prompt", "What colour is it?")
    chances = [row["probability"] for row in found]
    assert {row["answer"] for row in found} == {*COLOURS, "yes", "no"} and found[0]["answer"] == written[0][
        "answer"
    ]
    assert chances == sorted(chances, reverse=True) and all(0 < chance < 1 for chance in chances)
    assert "give a picture and a question" in runyard.refuses("sample", "last", "--prompt", "Why?")


@pytest.mark.slow
def test_the_examples_plan_and_bad_data_makes_no_run(runyard):
    assert runyard.json("plan", "vilbert-vqa")[0]["config"]["optim"]["groups"][0]["lr_multiple"] == 0.1
    assert "`run` needs" not in runyard("plan", "vilbert-tiny").stderr
    runyard.write("cat.jpg", "not a picture")
    runyard.write("own.jsonl", '{"image": "cat.jpg", "question": "What?", "answers": ["cat"]}')
    assert "cat.jpg is not a picture" in runyard.refuses("run", "vilbert-tiny", "data.train=own.jsonl")
