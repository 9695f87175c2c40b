"""`<run:output>` and the like: facts that a job learns only when it starts."""

import re

FIELD = re.compile(r"<run:(\w+)>")
MEANINGS = {
    "output": "the run's output folder",
    "config": "a JSON file with the config",
    "wandb_config": "the config in the form that wandb.init reads",
    "id": "the run's number",
    "name": "the run's name",
    "directory": "the folder in which the command starts",
    "gpus": "the number of GPUs on this node",
    "nodes": "the number of nodes",
    "node_rank": "this node's number, from 0",
    "leader": "the host name of node 0",
    "port": "a port on node 0 for the processes to meet at",
}


def run_field(name: str) -> str:
    assert name in MEANINGS
    return f"<run:{name}>"
