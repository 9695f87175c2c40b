"""Conversations, preferences and plain text, from users' files to tokens with a mask of what is trained.

    class Data(ChatSettings, DataConfig): ...                     # settings.py, which loads without torch

    tokenizer = load_tokenizer(name_or_folder)                    # data/hub_tokenizer.py
    template = ChatTemplate.of(tokenizer, config.data)            # template.py
    data = load_chat(files, template, config.data, "sft", 2048)   # dataset.py; or "dpo", or "text"
    train, valid = data.split(config.data.valid_fraction)

`data[i]` is one conversation, as a tuple of `Tokens(ids, trained)`. `trained[t]` says that `ids[t]` is a
target, to be predicted from `ids[:t]`. Most conversations are one sequence, but a template that rewrites
earlier turns makes one for each answer. For "dpo" the tuple is always (chosen, rejected).
`data.summary()` tells what was dropped and why, and `data.uses_template` is false for bare texts.

For generation there are `template.prompt_ids(messages)`, `template.stop_ids` and `Tokens.last_answer()`.
`template.text` has the date and options written into it. Saved as the tokenizer's `chat_template`, it gives
the same prompts in `transformers` alone, and `ChatTemplate(tokenizer, text)` restores it.
"""
