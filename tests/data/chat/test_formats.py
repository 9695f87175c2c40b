"""Every format gives the same tokens, and a bad row gets its file and line."""

import json
import random

import numpy as np
import pytest
from data.chat.chatting import targets, template, turns

from runyard.base.errors import UserError

pytestmark = pytest.mark.slow

TALK = turns("Say it", "It is blue", "Again\nplease", "Blue", system="Be brief")
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[each["role"]], "value": each["content"]} for each in TALK]
ALPACA = {
    "system": "Be brief",
    "history": [["Say it", "It is blue"]],
    "instruction": "Again",
    "input": "please",
}
OTHER = {"role": "assistant", "content": "Red"}


def plain(data):
    return [[(ids.tolist(), trained.tolist()) for ids, trained in sample] for sample in data]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"conversations": SHAREGPT}, {}),
        ({"conversations": SHAREGPT[1:], "system": "Be brief", "tools": ""}, {}),
        ({"messages": json.dumps(TALK), "text": "a rendering"}, {}),
        (
            {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in TALK]},
            {},
        ),
        (ALPACA | {"output": "Blue", "chosen": "a", "rejected": "b"}, {}),
        (ALPACA | {"output": "Blue", "input": "", "context": "please"}, {}),
        (
            ALPACA | {"output": "Blue", "input": "no", "question": "please"},
            {"instruction": "instruction", "input": "question"},
        ),
        ({"messages": TALK[:-1], "response": "Blue"}, {}),
        ({"messages": TALK[:-1], "completion": TALK[-1:], "system": "Be brief"}, {}),
        ({"messages": TALK, "answer": "Blue"}, {}),
        ({"messages": TALK, "response": "Red"}, {"messages": "messages"}),
        ({"messages": TALK, "instruction": "a", "question": "b"}, {}),
        (ALPACA | {"Reply": "Blue", "output": "no", "messages": []}, {"output": "Reply"}),
    ],
)
def test_each_spelling_of_a_conversation_gives_the_same_tokens(load, row, columns):
    assert plain(load([row], columns=columns)) == plain(load([{"messages": TALK}], name="clean.jsonl"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TALK[:4], "completion": TALK[4:]},
        {"messages": [*TALK[:2], TALK[2] | {"weight": 0}, *TALK[3:]]},
        {"prompt": TALK[:4], "chosen": TALK[4:], "rejected": [OTHER]},
    ],
)
def test_answers_in_the_prompt_or_of_no_weight_are_not_trained(load, row):
    assert targets(load([row])) == ["Blue</s>"]


@pytest.mark.parametrize(
    "row",
    [
        ALPACA | {"chosen": "Blue", "rejected": "Red"},
        {"conversations": SHAREGPT[:4], "chosen": SHAREGPT[4], "rejected": {"from": "gpt", "value": "Red"}},
        {"chosen": TALK, "rejected": [*TALK[:4], OTHER]},
        {"prompt": "Say it", "chosen": TALK, "rejected": [*TALK[:4], OTHER], "messages": TALK},
    ],
)
def test_a_preference_is_two_answers_to_one_prompt(load, row):
    data = load([row], objective="dpo")
    assert targets(data) == ["Blue</s>", "Red</s>"]
    assert [each.last_answer()[0] for each in data[0]] == [data.template.prompt_ids(TALK[:4])] * 2


def test_texts_without_a_prompt_part_between_words_and_equal_ones_are_dropped(load):
    rows = [
        {"chosen": "It is blue", "rejected": "It is black"},
        {"prompt": "a", "chosen": "b", "rejected": "b"},
    ]
    data = load(rows, objective="dpo")
    assert targets(data) == [" blue</s>", " black</s>"]
    assert data.facts()["dropped"] == {"the two answers are the same": 1}


@pytest.mark.parametrize(
    "text",
    [
        '\ufeffInstruction;Output\r\n"Say\r\nit";4\r\n;\r\n',
        'My data,\n\nquestion,answer\n"Say\nit",4\n',
        'prompt,completion\n"[{""role"": ""user"", ""content"": ""Say\\nit""}]",4\n',
    ],
)
def test_a_spreadsheet_reads_like_clean_rows(load, text):
    assert plain(load(text, name="sheet.csv")) == plain(load([{"instruction": "Say\nit", "output": 4}]))


def test_the_nulls_that_parquet_adds_to_objects_change_nothing(load):
    import pyarrow.parquet

    calls = [
        {"function": {"name": "look", "arguments": arguments}} for arguments in ({"at": "it"}, {"far": 1})
    ]
    rows = [{"messages": [TALK[1], {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    assert plain(load(None, name="rows.parquet")) == plain(load(rows))


@pytest.mark.parametrize("splitter", ["bytes", "words"])
def test_every_token_of_a_long_text_is_a_target_once(load, splitter):
    text, chat = "Say it is blue\n\n  again. " * 6000, template(splitter=splitter)
    data = load(text, chat, "text", 1000, "book.txt")
    found = np.concatenate([ids[trained] for ((ids, trained),) in data])
    assert found.tolist() == [*chat.encode(text), chat.tokenizer.eos_token_id]
    assert data.longest == 1000


def test_the_split_ignores_the_order_of_rows_and_keeps_a_prompt_on_one_side(load):
    rows = [{"instruction": f"Say {number // 2}", "output": f"{number}"} for number in range(40)]
    train, valid = load(rows).split(0.2)
    random.Random(0).shuffle(rows)
    assert sorted(plain(load(rows).split(0.2)[1])) == sorted(plain(valid))
    asked = [{tuple(sample[0].last_answer()[0]) for sample in side} for side in (train, valid)]
    assert (len(train), len(valid), asked[0] & asked[1]) == (32, 8, set())


def test_openais_older_functions_are_the_tools(load):
    row, tool = {"messages": TALK}, {"name": "look"}
    found = plain(load([row | {"functions": [tool]}], template("plain")))
    assert found == plain(load([row | {"tools": [tool]}], template("plain"), name="new.jsonl"))
    assert found != plain(load([row], template("plain"), name="none.jsonl"))


def test_rows_are_tokenized_once_for_each_template(load, monkeypatch):
    expected = plain(load([{"messages": TALK}]))
    assert plain(load(None, template("smollm2"))) != expected
    monkeypatch.delattr("runyard.data.chat.dataset.rows_in")
    assert plain(load(None)) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"messages": [{"role": "asistant", "content": "a"}]},
            "unknown role 'asistant'. Did you mean 'assistant'",
        ),
        ({"messages": [{"role": "user"}]}, "message 1 of 'messages' has no 'content'"),
        ({"messages": ["Hello"]}, "must be an object such as"),
        ({"messages": "[{'role': 'user'}]"}, "'messages' is text, and not valid JSON"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "a part that is not text"),
        ({"conversations": [{"from": "function_call", "value": "{}"}]}, "must be an object with a 'name'"),
        ({"instruction": "a", "output": ["b"]}, "'output' must be text"),
        (
            {"instruction": "a", "output": None},
            "has 'instruction', which is not a known format.*data.columns",
        ),
        ({"instruction": "a\ud83d", "output": "b"}, "half of a character"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "'history' must be a list of pairs"),
        ({"instruction": "Solve", "question": "1+1", "answer": "2"}, "both 'instruction' and 'question'"),
        ({"text": "a"}, "add objective=text"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(load, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl:2: .*{message}"):
        load([{"messages": TALK}, row])


def test_settings_that_do_not_suit_the_rows_are_refused(load):
    with pytest.raises(UserError, match="objective=dpo needs the columns 'chosen' and 'rejected'"):
        load([{"messages": TALK}], objective="dpo")
    with pytest.raises(
        UserError, match=r"no 'mesages' for data\.columns\.messages\. Did you mean 'messages'"
    ):
        load(None, columns={"messages": "mesages"})


@pytest.mark.parametrize(
    ("file", "objective", "rows"),
    [("sharegpt-tools.json", "sft", 60), ("sharegpt-preferences.json", "dpo", 40)],
)
def test_real_files_lose_no_row(load, shared, file, objective, rows):
    text = (shared / "data/chat" / file).read_text()
    data = load(text, template("qwen2_5"), objective, 10**5, file)
    assert (len(data), data.counts.cut) == (rows, 0)


@pytest.mark.parametrize(("column", "remedy"), [("response", "data.columns.messages="), ("system", "Remove")])
def test_a_column_that_contradicts_the_messages_is_refused(load, column, remedy):
    with pytest.raises(UserError, match=remedy):
        load([{"messages": TALK, column: "Red"}])
