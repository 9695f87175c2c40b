"""A command that adds up multiples of --by, and can go on from where it stopped."""

import argparse
import json
import time

from gate import is_held

import runyard

parser = argparse.ArgumentParser()
parser.add_argument("--by", type=float)
parser.add_argument("--resume", action="store_true")
arguments = parser.parse_args()

saved = runyard.output_dir() / "state.json"
state = json.loads(saved.read_text()) if arguments.resume else {"step": 0, "total": 0}
for step in range(state["step"] + 1, 7):
    state = {"step": step, "total": state["total"] + step * arguments.by}
    print(f"step={step} total={state['total']}", flush=True)
    runyard.log(miss=abs(state["total"] - 42), step=step)
    saved.write_text(json.dumps(state))
    while step == 3 and is_held():
        saved.with_name("held").touch()
        time.sleep(0.1)
