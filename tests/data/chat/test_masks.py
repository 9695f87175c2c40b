"""Which tokens are trained, and after which prompt, in each model family's template."""

import pytest
from data.chat.chatting import answers, targets, template, tokenizer, turns

from runyard.base.errors import UserError
from runyard.data.chat.settings import ChatSettings
from runyard.data.chat.template import ChatTemplate
from runyard.data.hub_tokenizer import load_tokenizer

pytestmark = pytest.mark.slow

TALK = turns("Say it", "It is blue", "Again", "Blue again", system="Be brief")
TOOL = {"name": "look", "description": "Looks", "parameters": {"type": "object", "properties": {}}}
CALLING = {
    "conversations": [
        {"from": "human", "value": "Say it"},
        {"from": "function_call", "value": '{"name": "look", "arguments": "{\\"at\\": \\"it\\"}"}'},
        {"from": "observation", "value": "blue"},
        {"from": "gpt", "value": "It is blue"},
    ],
    "tools": [TOOL],
}


@pytest.mark.parametrize(
    ("name", "end", "sequences"),
    [
        ("plain", "</s>", 1),
        ("smollm2", "<|im_end|>", 1),
        ("qwen2_5", "<|im_end|>", 1),
        ("llama3_2", "<|eot_id|>", 1),
        ("gemma3", "<end_of_turn>", 1),
        ("phi3_5", "<|end|>", 1),
        ("qwen3", "<|im_end|>", 2),
        ("mistral_7b_v0_3", "</s>", 2),
        ("mistral_nemo", "</s>", 2),
        ("deepseek_r1_distill", "<｜end▁of▁sentence｜>", 2),
    ],
)
@pytest.mark.parametrize("splitter", ["bytes", "words"])
def test_targets_are_the_answers_and_each_follows_its_generation_prompt(load, name, end, sequences, splitter):
    chat = template(name, splitter)
    data = load([{"messages": TALK}], chat)
    found = [text.removeprefix("<think>\n\n</think>").strip() for text in targets(data)]
    end = chat.decode(chat.encode(end))
    assert found == [f"It is blue{end}", f"Blue again{end}"]
    # GPT-2's way of splitting treats the two line breaks that end a prompt differently before a word.
    assert len(data[0]) == (2 if (name, splitter) == ("llama3_2", "bytes") else sequences)
    for (context, answer), turn in zip(answers(data[0]), (2, 4), strict=True):
        exported = chat.tokenizer.apply_chat_template(
            TALK[:turn], chat_template=chat.text, add_generation_prompt=True
        )
        assert context == chat.prompt_ids(TALK[:turn]) == exported["input_ids"]
        assert context.count(chat.tokenizer.bos_token_id) <= 1
        assert answer[-1] == chat.stop_ids[0]


def test_smollm2_has_the_reference_targets_and_loss(load):
    import torch
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chat = ChatTemplate.of(load_tokenizer(name), ChatSettings())
    [(ids, trained)] = load([{"messages": turns("What is 2+2?", "2+2 is 4.")}], chat)[0]
    assert (len(ids), ids[trained].tolist()) == (37 + 8, [34, 27, 34, 314, 216, 36, 30, 2])
    assert chat.stop_ids == [chat.tokenizer.pad_token_id] == [2]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        mean = model(torch.tensor(ids)[None], labels=torch.tensor(ids * trained - 100 * ~trained)[None]).loss
    assert 8 * float(mean) == pytest.approx(7.0864, abs=1e-3)


@pytest.mark.parametrize("splitter", ["bytes", "words"])
def test_an_answer_does_not_merge_with_the_end_of_its_prompt(load, splitter):
    chat = template("smollm2", splitter)
    data = load([{"messages": turns("Say it", "\n\nblue")}, {"prompt": "It is bl", "completion": "ue"}], chat)
    assert data[0][0].last_answer()[0] == chat.prompt_ids(turns("Say it"))
    assert (targets(data, 0), targets(data, 1)) == (["\n\nblue<|im_end|>"], ["ue</s>"])


@pytest.mark.parametrize("text", ["It is{}", "<s>It is{}</s>"])
def test_bare_texts_have_one_bos_and_one_trained_eos(load, text):
    prompt, completion = text.format("| blue").split("|")
    for row, objective in [
        ({"prompt": prompt, "completion": completion}, "sft"),
        ({"text": prompt + completion}, "text"),
    ]:
        data = load([row], objective=objective)
        [(ids, trained)] = data[0]
        assert data.template.decode(ids) == "<s>It is blue</s>"
        assert trained[-1] and not data.uses_template


def test_rows_that_lose_their_answer_are_dropped_and_counted_and_a_cut_one_gets_no_end(load):
    rows = [
        turns("x" * 99, "blue"),
        turns("Say it", "x" * 99),
        turns("Say it", "blue"),
        turns("Say it"),
        turns("a", " "),
        turns("", "a"),
    ]
    data = load([{"messages": row} for row in rows], context=60)
    assert (len(data), data.counts.cut, len(data[0][0].ids)) == (2, 1, 60)
    assert set(targets(data)[0]) == {"x"}
    assert data.facts()["dropped"] == {
        "the prompt fills model.context": 1,
        "there is no answer": 1,
        "an answer is empty": 1,
        "a user's message is empty": 1,
    }
    assert "rows.jsonl:4" in data.summary()
    with pytest.raises(UserError, match=r"nothing is left .*rows.jsonl:1.* Raise model.context, which is 8"):
        load(None, context=8)


def test_the_date_and_options_are_written_into_the_template():
    dated = template("llama3_2", date="2031-02-03")
    assert "03 Feb 2031" in tokenizer().apply_chat_template(TALK, chat_template=dated.text, tokenize=False)
    direct = template("qwen3", template_options={"enable_thinking": False})
    assert direct.decode(ChatTemplate(tokenizer(), direct.text).prompt_ids(TALK[:2])).endswith("</think>\n\n")
    with pytest.raises(UserError, match="enable_thinkin: the chat template has no such variable"):
        template("qwen3", template_options={"enable_thinkin": False})


@pytest.mark.parametrize("name", ["plain", "qwen2_5", "qwen3", "llama3_1"])
def test_a_tool_call_is_trained_with_its_arguments_as_an_object_and_its_result_is_not(load, name):
    call, answer = targets(load([CALLING], template(name)))
    assert '"look"' in call and '{"at": "it"}' in call and "blue" not in call
    assert "It is blue" in answer


@pytest.mark.parametrize(
    ("name", "row", "lost"),
    [
        ("smollm2", CALLING, "the tools"),
        ("gemma3", {"conversations": CALLING["conversations"][:2]}, "a tool call"),
        ("smollm2", {"messages": [TALK[1], TALK[2] | {"reasoning_content": "Hm"}]}, "an answer's reasoning"),
        (
            "phi3",
            {"messages": [TALK[1], {"role": "tool", "content": "a"}, TALK[2]]},
            "message 2, of the role 'tool'",
        ),
    ],
)
def test_a_template_that_drops_part_of_a_row_is_refused(load, name, row, lost):
    with pytest.raises(
        UserError, match=f"rows.jsonl:2: the chat template leaves out {lost}.*data.template=plain"
    ):
        load([{"messages": TALK[1:]}, row], template(name))


def test_reasoning_that_the_prompt_opens_is_trained_once(load):
    data = load([{"messages": turns("Say it", "<think>\nHm\n</think>blue")}], template("deepseek_r1_distill"))
    assert data.template.decode(data[0][0].ids).count("<think>") == 1
    assert targets(data)[0].startswith("Hm\n</think>blue")


def test_a_template_cannot_reach_python(load):
    chat = ChatTemplate(tokenizer(), "{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(UserError, match=r"the chat template fails .*unsafe"):
        load([{"messages": TALK}], chat)
