"""GPT-2 in OpenAI's TensorFlow layout, under Hugging Face's names and shapes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from runyard.base.errors import UserError
from runyard.base.text import text_of
from runyard.nn.convert.tf_bundle import Bundle

STATE_FILE = "checkpoint"  # names the newest checkpoint of a folder
SIDE_FILES = ("hparams.json", "encoder.json", "vocab.bpe")

_SLOT = re.compile(r"(model/.+)/(Adam|Adafactor)[A-Za-z]*(?:_(\d))?")
_HPARAMS = {"n_vocab": "vocab_size", "n_ctx": "n_positions", "n_embd": "n_embd", "n_layer": "n_layer"}


def newest_prefix(folder: Path) -> Path:
    """What the names of the newest checkpoint's files begin with. A prefix or an index names its own."""
    if Path(f"{folder}.index").is_file() or (folder.suffix == ".index" and folder.is_file()):
        return Path(str(folder).removesuffix(".index"))
    if (state := folder / STATE_FILE).is_file():
        text = state.read_text("utf-8-sig", errors="replace")
        if not (
            named := re.search(r"""^\s*model_checkpoint_path\s*:\s*["'].*?([^/\\"']+)["']""", text, re.M)
        ):
            raise UserError(f"{state} has no model_checkpoint_path, so it names no checkpoint.")
        return folder / named[1]  # its own folder is often one on the machine that wrote it
    if not (indexes := sorted(folder.glob("*.index"))):
        raise UserError(f"{folder} holds no TensorFlow checkpoint: no '{STATE_FILE}' file and no *.index.")
    return max(indexes, key=lambda path: [int(n) for n in re.findall(r"\d+", path.name)]).with_suffix("")


class OpenAICheckpoint:
    """Names are those of `GPT2Model`, such as `h.0.attn.c_attn.weight`; matrices are [in, out], as there.

    Opening checks that every weight is present with the right shape. Tensors are read when asked for.
    """

    def __init__(self, folder: Path) -> None:
        self._bundle = Bundle(newest_prefix(folder))
        self.folder = self._bundle.prefix.parent
        self.config = self._shape_config()
        self._variables = dict(_variables(self.config))
        self.shapes = {name: shape for name, (_, shape) in self._variables.items()}
        self._check_variables()
        self._add_hparams()

    def weight(self, name: str) -> Tensor:
        variable, shape = self._variables[name]
        return self._bundle.read(variable).reshape(shape)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.weight(name)) for name in self.shapes)

    @property
    def global_step(self) -> int | None:
        return int(self._bundle.read("global_step")) if "global_step" in self._bundle.shapes else None

    @property
    def optimizer(self) -> str | None:
        """`adam` or `adafactor` if the checkpoint holds that one's state, which OpenAI's own do not."""
        return next((slot[2].lower() for slot in self._slots()), None)

    def optimizer_state(self, name: str) -> dict[str, Tensor]:
        """A weight's entry for `state` in `Adafactor` or `MultistepAdam`. It is empty for a frozen weight."""
        variable, shape = self._variables[name]
        slots = sorted((int(slot[3] or 0), slot[0]) for slot in self._slots() if slot[1] == variable)
        if not slots:
            return {}
        # TensorFlow only numbers the slots, in the order in which the optimizer made them.
        keys = {"exp_avg": shape, "exp_avg_sq": shape}
        if self.optimizer == "adafactor":
            if len(shape) == 2:
                keys = {"exp_avg": shape, "exp_avg_sq_row": shape[:1], "exp_avg_sq_col": shape[1:]}
            if len(slots) < len(keys):  # no momentum
                del keys["exp_avg"]
        found = [self._bundle.shapes[slot] for _, slot in slots]
        if len(found) != len(keys) or not all(map(_fits, found, keys.values())):
            raise UserError(
                f"{self._bundle.index}: the optimizer's state for {variable} is of an unknown kind."
            )
        pairs = zip(keys.items(), slots, strict=True)
        state = {key: self._bundle.read(slot).reshape(shape) for (key, shape), (_, slot) in pairs}
        return {**state, "step": torch.tensor(self.global_step or 0)}

    def _slots(self) -> Iterator[re.Match[str]]:
        return (slot for name in self._bundle.shapes if (slot := _SLOT.fullmatch(name)))

    def _shape_config(self) -> dict[str, int]:
        shapes = self._bundle.shapes
        for name in ("model/wte", "model/wpe"):
            if len(shapes.get(name, ())) != 2:
                raise UserError(
                    f"{self._bundle.index} is not GPT-2 in OpenAI's layout: it has no matrix {name}."
                )
        blocks = {match[1] for name in shapes if (match := re.match(r"model/h(\d+)/", name))}
        (vocabulary, width), (positions, _) = shapes["model/wte"], shapes["model/wpe"]
        return {"vocab_size": vocabulary, "n_positions": positions, "n_embd": width, "n_layer": len(blocks)}

    def _check_variables(self) -> None:
        index, stored = self._bundle.index, self._bundle.shapes
        expected = dict(self._variables.values())
        for variable, shape in expected.items():
            if variable not in stored:
                raise UserError(f"{index} lacks GPT-2's variable {variable}.")
            if not _fits(stored[variable], shape):
                raise UserError(
                    f"{index}: {variable} has the shape {list(stored[variable])}, not {list(shape)}."
                )
        for variable in stored:
            is_slot = variable.rpartition("/")[0] in expected
            if variable.startswith("model/") and variable not in expected and not is_slot:
                raise UserError(f"{index} holds {variable}, which GPT-2 does not have.")

    def _add_hparams(self) -> None:
        """Only hparams.json knows the number of heads, and a training run's folder has none."""
        path = self.folder / "hparams.json"
        try:
            hparams = json.loads(text_of(path.read_bytes(), path))
        except FileNotFoundError:
            return
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {path}: {error}.") from None
        heads = hparams.get("n_head") if isinstance(hparams, dict) else None
        if not isinstance(heads, int) or heads < 1 or self.config["n_embd"] % heads:
            raise UserError(f"{path} must give n_head, as a divisor of the width {self.config['n_embd']}.")
        for theirs, ours in _HPARAMS.items():
            if hparams.get(theirs, self.config[ours]) != self.config[ours]:
                found = f"{self._bundle.index} has {self.config[ours]}"
                raise UserError(f"{path} says that {theirs} is {hparams[theirs]!r}, but {found}.")
        self.config["n_head"] = heads


def _fits(stored: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """OpenAI's code gives each block's matrices a leading axis of 1."""
    return stored in (shape, (1, *shape))


def _variables(config: dict[str, int]) -> Iterator[tuple[str, tuple[str, tuple[int, ...]]]]:
    """Each Hugging Face name, with TensorFlow's name and the shape."""
    width = config["n_embd"]
    yield "wte.weight", ("model/wte", (config["vocab_size"], width))
    yield "wpe.weight", ("model/wpe", (config["n_positions"], width))
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    layers = {f"h.{n}.{name}": shape for n in range(config["n_layer"]) for name, shape in block.items()}
    for name, shape in {**layers, "ln_f": (width,)}.items():
        scope = "model/" + name.replace("h.", "h", 1).replace(".", "/")
        yield f"{name}.weight", (f"{scope}/{'w' if len(shape) == 2 else 'g'}", shape)
        yield f"{name}.bias", (f"{scope}/b", shape[-1:])
