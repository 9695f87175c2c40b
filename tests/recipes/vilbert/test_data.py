"""Questions in each format, the choice of answers, and what is wrong with people's files."""

import io
import json
import shutil
import tarfile
import zipfile

import pytest
from recipes.vilbert.toy import json_lines, paint, prepared, vqa_split, write_lines

from runyard.base.errors import UserError
from runyard.data.pictures.shapes import PAIRS, scene_at
from runyard.recipes.vilbert.config import QuestionData
from runyard.recipes.vilbert.questions import image_id
from runyard.recipes.vilbert.reading import Reader


def read(place, **settings):
    return Reader(QuestionData(train=place if isinstance(place, list) else str(place), **settings)).read(
        "train"
    )


@pytest.mark.parametrize("zipped", [False, True])
def test_vqa_v2_by_split_names_and_slices(tmp_path, zipped):
    vqa_split(tmp_path, "train2014", [1, 2], zipped=zipped)
    vqa_split(tmp_path, "val2014", [3, 4], zipped=zipped)
    found = read([f"{tmp_path}/balanced_real_train", f"{tmp_path}/balanced_real_val[3:]"])
    assert [question.id for question in found] == [1000, 1001, 2000, 2001, 4001]
    assert (found[0].text, found[0].commonest, found[0].answer_type) == (
        "What colour is it?",
        "green",
        "other",
    )
    assert found[0].answers == ("green",) * 9 + ("dark",)
    assert found[-1].image.path.name == "COCO_val2014_000000000004.png"
    assert [each.id for each in read("elsewhere/balanced_real_val[:-3]", images=f"{tmp_path}/images")] == [
        3000
    ]
    assert read(next(tmp_path.glob("*uestions*Train*" if zipped else "*train*uestions*"))) == found[:4]
    assert read(f"{tmp_path}/balanced_real_train", max_questions=3) == found[:3]
    assert read([f"{tmp_path}/balanced_real_train", f"{tmp_path}/balanced_real_val[1000:]"]) == found[:4]
    with pytest.raises(UserError, match="leaves no questions"):
        read(f"{tmp_path}/balanced_real_val[1000:]")


def test_vqa_v2_from_a_url_with_its_pictures_in_a_zip(site, tmp_path):
    vqa_split(site.folder, "val2014", [3], zipped=True)
    pictures = shutil.make_archive(tmp_path / "val2014", "zip", site.folder / "images")
    (question,) = read(f"{site.url}/balanced_real_val[:1]", images=pictures)
    assert (question.commonest, question.image.member) == ("red", "val2014/COCO_val2014_000000000003.png")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda asked, notes: notes.pop(), "does not match .* it does not answer question 2001"),
        (lambda asked, notes: asked.pop(), "does not match .* it answers question 2001, which is not asked"),
        (
            lambda asked, notes: notes[0].update(image_id=2),
            "question 1000 is about image 2 in the first and 1",
        ),
        (lambda asked, notes: asked.append(asked[0]), "has question 1000 twice"),
        (
            lambda asked, notes: asked[1].update(image_id=77),
            "question 1001 is about the image 77, which is not in",
        ),
        (
            lambda asked, notes: asked[2].pop("question"),
            "entry 3, is not in the format of VQA's questions: .*`question`",
        ),
        (lambda asked, notes: notes[0].update(answers=[]), "question 1000 has no answers"),
    ],
)
def test_faults_in_vqa_files(tmp_path, edit, message):
    vqa_split(tmp_path, "train2014", [1, 2], edit=edit)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


def test_missing_and_damaged_vqa_files(tmp_path):
    vqa_split(tmp_path, "train2014", [1])
    with pytest.raises(UserError, match=r"neither v2_Questions_Val_mscoco\.zip nor"):
        read(f"{tmp_path}/balanced_real_val")
    with pytest.raises(UserError, match="Did you mean 'balanced_real_train'"):
        read(f"{tmp_path}/balanced_real_trian")
    annotations = tmp_path / "v2_mscoco_train2014_annotations.json"
    annotations.write_bytes(annotations.read_bytes()[:-9])
    with pytest.raises(
        UserError, match=r"annotations\.json is not in the format of VQA's annotations: .*truncated"
    ):
        read(tmp_path)
    annotations.unlink()
    with pytest.raises(UserError, match=r"data\.train has no answers"):
        prepared(tmp_path, {"data.train": str(tmp_path)})


def test_easy_vqa(shared):
    questions = read(shared / "data/easy-vqa/test")
    assert (len(questions), len({each.image for each in questions})) == (9673, 1000)
    first = questions[0]
    assert (first.text, first.answers, first.image.member) == (
        "what is the red shape?",
        ("triangle",),
        "images/0.png",
    )
    assert sum(each.commonest == "yes" for each in questions) / 9673 == pytest.approx(0.3733, abs=5e-5)


def test_easy_vqa_unpacked_beside_its_zip(tmp_path):
    paint(tmp_path / "images/7.png", 7)
    shutil.make_archive(tmp_path / "images", "zip", tmp_path, "images")
    (tmp_path / "questions.json").write_text(json.dumps([["what colour?", "green", 7]], indent=1))
    assert [each.image.path for each in read(tmp_path)] == [tmp_path / "images/7.png"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_as_people_write_them(tmp_path, encoding):
    paint(picture := tmp_path / "photos/café.png", 1)
    rows = [
        {"image": "photos/café.png", "question": "One?", "answers": ["Red", "crimson"], "question_id": "a"},
        {"image": "photos\\café.png", "question": "Two?", "answer": 2.0},
        {"image": str(picture), "question": "Three?", "answers": True},
        {"image": "café.png", "question": "Four?", "answers": [{"answer": " dog "}], "answer_type": "animal"},
    ]
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "own.jsonl").write_bytes(text.encode(encoding))
    found = read(tmp_path / "own.jsonl")
    assert [(each.id, each.answers, each.answer_type) for each in found] == [
        ("a", ("Red", "crimson"), "other"),
        (1, ("2",), "number"),
        (2, ("yes",), "yes/no"),
        (3, ("dog",), "animal"),
    ]
    assert {each.image.path for each in found} == {picture}
    assert read(tmp_path) == read(tmp_path / "*.jsonl") == found


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            '{"image": "gone.png", "question": "?", "answer": "x"}',
            r":2 is about the image gone.png, which is not in",
        ),
        (
            '{"image": "1.png", "question": "?", "answer": "x"}',
            r":2 is about the image 1.png, which could be .* or",
        ),
        (
            '{"image": "a/1.png", "text": "?"}',
            ":2 has no text in the field 'question'. Its fields are: image, text",
        ),
        ('{"image": "a/1.png", "question": "?", "answers": [""]}', ":2 has an answer that is empty"),
        ('{"image": "a/1.png", "question": "\\ud83d", "answer": "x"}', ":2 holds half of a character"),
        (
            '{"image": "a/1.png", "question": "Why?"}',
            r"question 1 \(Why\?\) has no answer, though others have",
        ),
        ('{"image": "a/1.png",', ":2: not valid JSON"),
        ("7", ":2 should be an object"),
    ],
)
def test_faults_in_json_lines(tmp_path, line, message):
    paint(tmp_path / "a/1.png", 1)
    paint(tmp_path / "b/1.png", 2)
    (path := tmp_path / "own.jsonl").write_text(
        '{"image": "a/1.png", "question": "?", "answer": "x"}\n' + line
    )
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, {"data.train": str(path)})


def test_ids_of_images():
    names = [
        "COCO_val2014_000000458752.jpg",
        "000000458752.jpg.npz",
        "458752",
        "0.png",
        "cat.v2.PNG",
        "img_7",
    ]
    assert list(map(image_id, names)) == ["458752", "458752", "458752", "0", "cat.v2", "img_7"]


def test_questions_about_shapes_are_true_of_their_pictures():
    checked = set()
    for question in Reader(QuestionData(shapes=40)).read("train"):
        scene = scene_at(int(question.image.place.stem), pairs=PAIRS)
        words, (answer,) = question.text.rstrip("?").split(), question.answers
        named = [shape for shape in scene.shapes if {shape.colour, shape.kind} & set(words)]
        if words[0] == "How":
            assert answer == str(len(scene.shapes))
        elif words[0] == "Is":
            assert answer == ("yes" if named else "no")
        elif words[-1] == "other":
            assert scene.relation in question.text and answer == scene.shapes[0].colour
        else:
            assert [shape.colour if words[1] == "colour" else shape.kind for shape in named] == [answer]
        checked.add(answer)
    assert len(checked) == 14


def test_whole_pictures_are_held_back_and_only_training_gives_answers(tmp_path):
    path = json_lines(tmp_path, 4)
    with open(path, "a") as file:
        file.write('{"image": "photos/0.png", "question": "Late?", "answer": "late"}\n')
        file.write('{"image": "photos/3.png", "question": "Held?", "answer": "held"}\n')
    recipe = prepared(tmp_path, {"data.train": path, "data.valid_from": "end"})
    assert [each.image.path.name for each in recipe.samples["valid"]] == ["3.png"] * 3
    assert "late" in recipe.design.answers.spellings and "held" not in recipe.design.answers.spellings


def test_held_back_pictures_come_from_all_over(tmp_path):
    recipe = prepared(tmp_path, {"data.train": json_lines(tmp_path, 8), "data.valid_fraction": 0.5})
    held = {int(each.image.path.stem) for each in recipe.samples["valid"]}
    assert sorted(number // 2 for number in held) == [0, 1, 2, 3]
    assert not held & {int(each.image.path.stem) for each in recipe.samples["train"]}


def test_settings_that_play_no_part_are_named(tmp_path, capsys):
    prepared(tmp_path, {"data.max_regions": 2, "data.patch_size": 8})
    said = capsys.readouterr().err
    assert "data.max_regions has no effect with data.regions=patches" in said and "patch_size" not in said
    data = QuestionData(features="a.tsv", min_score=0.5, max_regions=9, answers="a.txt", min_answer_count=2)
    assert data.without_effect() == {"min_score": "data.features", "min_answer_count": "data.answers"}


def test_answers_are_counted_by_meaning_and_the_rest_are_skipped(tmp_path, capsys):
    paint(tmp_path / "a.png", 1)
    given = ["t shirt", "T-shirt", "T-shirt", "two", "2", "rare"]
    path = write_lines(
        tmp_path / "own.jsonl", [{"image": "a.png", "question": "?", "answer": text} for text in given]
    )
    settings = {"data.train": path, "data.valid": path, "data.min_answer_count": 2}
    recipe = prepared(tmp_path, settings)
    assert (recipe.design.answers.spellings, recipe.size("train"), recipe.size("valid")) == (
        ["T-shirt", "2"],
        5,
        6,
    )
    assert "skipping 1 of 6 questions" in capsys.readouterr().err
    assert prepared(tmp_path, {**settings, "data.skip_unanswerable": False}).size("train") == 6
    with pytest.raises(UserError, match="no answer occurs 9 times"):
        prepared(tmp_path, {**settings, "data.min_answer_count": 9})


def test_only_the_commonest_answer_is_learnt_if_asked(tmp_path):
    vqa_split(tmp_path, "train2014", [1, 2])
    recipe = prepared(
        tmp_path, {"data.train": str(tmp_path), "data.all_answers": False, "data.valid_from": "end"}
    )
    assert (recipe.samples["train"][0].answers, len(recipe.samples["valid"][0].answers)) == (("green",), 10)


def test_allennlps_vocabulary_is_used_where_it_can_be_had(tmp_path, site, capsys):
    with tarfile.open(site.folder / "vocab.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("./answers.txt")
        member.size = len(content := b"@@UNKNOWN@@\nyes\nno\nzebra\n")
        archive.addfile(member, io.BytesIO(content))
    assert prepared(tmp_path, {"data.answers": f"{site.url}/vocab.tar.gz"}).design.answers.spellings == [
        "yes",
        "no",
        "zebra",
    ]
    gone = {"data.answers": f"{site.url}/gone.tar.gz"}
    with pytest.raises(UserError, match="no such file"):
        prepared(tmp_path, gone)
    assert len(prepared(tmp_path, {**gone, "data.answers_optional": True}).design.answers) == 5
    assert "taken from the training data instead" in capsys.readouterr().err


def test_the_fingerprint_follows_the_pictures_contents_and_not_their_place(tmp_path):
    before = prepared(tmp_path / "a").fingerprints
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with zipfile.ZipFile(tmp_path / "b/photos.zip", "w") as archive:
        for picture in (tmp_path / "b/photos").iterdir():
            archive.write(picture, f"photos/{picture.name}")
    shutil.rmtree(tmp_path / "b/photos")
    assert prepared(tmp_path, {"data.train": f"{tmp_path}/b/own.jsonl"}).fingerprints == before
    paint(tmp_path / "a/photos/0.png", 100)
    assert prepared(tmp_path, {"data.train": f"{tmp_path}/a/own.jsonl"}).fingerprints != before
