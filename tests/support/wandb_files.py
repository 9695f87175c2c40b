"""Reads back what W&B wrote in offline mode."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record


def wandb_records(folder):
    """W&B's package has no reader for these files: LevelDB's log format, after a header of seven bytes."""
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, at, record = path.read_bytes(), 7, b""
        while at < len(content):
            if -at % 32768 in range(1, 7):  # too little of a block is left for a chunk
                at += -at % 32768
            _, size, kind = struct.unpack_from("<IHB", content, at)
            record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # a whole record, or its last chunk
                yield Record.FromString(record)
                record = b""


def wandb_rows(folder):
    histories = (record.history.item for record in wandb_records(folder) if record.HasField("history"))
    return [
        {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}
        for items in histories
    ]
