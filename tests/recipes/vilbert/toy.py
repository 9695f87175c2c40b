"""A tiny ViLBERT, and questions about plain-coloured pictures in each format."""

import json
import zipfile

from PIL import Image
from train.training import changed

from runyard.recipes.vilbert.recipe import VilbertRecipe
from runyard.train.setup import open_recipe

COLOURS = ("red", "green", "blue")
TINY = {
    "data": {"regions": "patches", "image_size": 32},
    "model": {"text": None, "layers": 2, "width": 16, "heads": 2},
    "train": {"steps": 12, "batch_size": 6, "log_every": 4, "precision": "fp32", "device": "cpu"},
    "optim": {"lr": 0.01},
}


def paint(path, number):
    """Each number gives a picture of its own size, in the colour that `colour_of` names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40 + number, 30), colour_of(number)).save(path)


def colour_of(number):
    return COLOURS[number % len(COLOURS)]


def asked(number):
    colour = colour_of(number)
    return [("What colour is it?", colour), ("Is this picture red?", "yes" if colour == "red" else "no")]


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def json_lines(folder, pictures=12):
    rows = []
    for number in range(pictures):
        paint(folder / f"photos/{number}.png", number)
        rows += [
            {"image": f"photos/{number}.png", "question": text, "answers": [answer]}
            for text, answer in asked(number)
        ]
    return write_lines(folder / "own.jsonl", rows)


def vqa_split(folder, subset, numbers, *, zipped=False, edit=lambda questions, annotations: None):
    """As VQA v2 is distributed, with its pictures under `images`. The test set has no annotations."""
    questions, annotations = [], []
    for number in numbers:
        paint(folder / f"images/{subset}/COCO_{subset}_{number:012}.png", number)
        for index, (text, answer) in enumerate(asked(number)):
            ids = {"image_id": number, "question_id": 1000 * number + index}
            votes = [{"answer": given, "answer_id": at} for at, given in enumerate([answer] * 9 + ["dark"])]
            kind = "yes/no" if index else "other"
            questions.append({**ids, "question": text})
            annotations.append(
                {**ids, "answers": votes, "multiple_choice_answer": answer, "answer_type": kind}
            )
    edit(questions, annotations)
    title = subset[:-4].title()
    files = [
        (
            f"v2_Questions_{title}_mscoco.zip",
            f"v2_OpenEnded_mscoco_{subset}_questions.json",
            {"questions": questions},
        ),
        (
            f"v2_Annotations_{title}_mscoco.zip",
            f"v2_mscoco_{subset}_annotations.json",
            {"annotations": annotations},
        ),
    ]
    for archive, name, content in files[: 1 if title == "Test" else 2]:
        text = json.dumps({"info": {}, **content})
        if zipped:
            with zipfile.ZipFile(folder / archive, "w", zipfile.ZIP_DEFLATED) as packed:
                packed.writestr(name, text)
        else:
            (folder / name).write_text(text)


def tiny_config(folder, changes=None):
    changes = changes or {}
    data = {} if "data.train" in changes else {"data.train": json_lines(folder)}
    return changed(TINY, {**data, **changes})


def prepared(folder, changes=None):
    recipe = open_recipe(VilbertRecipe, tiny_config(folder, changes), None)
    recipe.fingerprints = recipe.prepare()
    return recipe
