"""Writes a run as one TensorBoard event file in its folder, in place of any older one."""

import textwrap
from time import time_ns

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from runyard.spec.yaml_writer import dump_yaml
from runyard.store.records import Values
from runyard.store.run import Run
from runyard.store.samples import Sample

_PREFIX = "events.out.tfevents"


class TensorBoardTracker:
    def __init__(self, run: Run) -> None:
        self._folder = run.path / "tensorboard"
        self._folder.mkdir(exist_ok=True)
        older = list(self._folder.glob(f"{_PREFIX}.*"))
        self._writer = RecordWriter((self._folder / f"{_PREFIX}.{time_ns()}.runyard").open("xb"))
        record = run.record()
        self._write(0, record.created, file_version="brain.Event:2")
        # A TensorBoard that has read the older file forgets it here.
        self._write(0, record.created, session_log=SessionLog(status=SessionLog.START))
        self._write(0, record.created, summary=_as_text("config", dump_yaml(record.job.config)))
        for path in older:
            path.unlink(missing_ok=True)

    def log(self, step: int, values: Values, time: float) -> None:
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._write(step, time, summary=Summary(value=scalars))

    def show(self, sample: Sample) -> None:
        tag = f"samples/{sample.name}"
        if sample.is_picture:
            with Image.open(sample.path) as picture:
                width, height = picture.size
            image = Summary.Image(width=width, height=height, encoded_image_string=sample.path.read_bytes())
            summary = Summary(value=[Summary.Value(tag=tag, image=image)])
        else:
            summary = _as_text(tag, sample.path.read_text(encoding="utf-8", errors="replace"))
        self._write(sample.step, sample.path.stat().st_mtime, summary=summary)

    def flush(self) -> None:
        self._writer.flush()

    def close(self, failed: bool) -> str:
        self._writer.close()
        return str(self._folder)

    def _write(self, step: int, time: float, **content: object) -> None:
        self._writer.write(Event(wall_time=time, step=step, **content).SerializeToString())


def _as_text(tag: str, text: str) -> Summary:
    """TensorBoard renders Markdown, in which an indented block stays as it is."""
    return text_pb(tag, textwrap.indent(text, "    "))
