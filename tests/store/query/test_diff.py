def test_commands_are_shown_as_they_ran_on_lines_of_their_own(lab):
    lab.add({"lr": 1}, [], command=["train", "--lr", "{lr}"])
    lab.add({"lr": 1, "resume": True}, [], command=["train", "--lr", "{lr}", "{resume:flag}"])
    lines = [" ".join(line.split()) for line in lab("diff", 1, 2).stdout.splitlines()]
    assert lines[1:6] == [
        "settings",
        "command of run 1: train --lr 1",
        "command of run 2: train --lr 1 --resume",
        "resume - true",
        "code: the same",
    ]


def test_data_that_was_not_recorded_is_not_called_the_same(lab):
    for job in ({}, {}, {"inputs": []}, {"inputs": []}):
        lab.add({}, [], **job)
    assert "data: not compared without `inputs`" in lab("diff", 1, 2).stdout
    assert "data: not compared without `inputs`" in lab("diff", 1, 3).stdout
    assert "data: the same" in lab("diff", 3, 4).stdout
