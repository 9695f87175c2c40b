"""What `runyard sample` does with a sentence VAE."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.files import replacing
from runyard.base.units import count
from runyard.recipes.optimus.latent_space import LatentSpace
from runyard.recipes.optimus.lines import tidy
from runyard.recipes.optimus.options import LatentOptions
from runyard.train.sampling import input_lines


def sample(space: LatentSpace, options: LatentOptions) -> list[Any]:
    """Sentences; or codes, unless they go to a file."""
    codes = _codes(space, options)
    if not options.encode:
        return space.decode(
            codes,
            length=options.length,
            seed=options.seed,
            temperature=0 if options.is_greedy else options.temperature,
            top_k=options.top_k or None,
            top_p=options.top_p,
        )
    if options.out is None:
        return codes.tolist()
    try:
        with replacing(options.out) as draft, draft.open("wb") as file:
            np.save(file, codes.numpy())
    except OSError as error:
        raise UserError(f"cannot write {options.out}: {error.strerror}.") from None
    notice(f"Wrote {count(len(codes), 'code')} of size {codes.shape[1]} to {options.out}.")
    return []


def _codes(space: LatentSpace, options: LatentOptions) -> Tensor:
    if options.task == "prior":
        return space.prior(options.count, options.seed)
    codes = space.encode(_sentences(options))
    if options.task == "interpolation":
        return codes.lerp(space.encode([tidy(options.to)]), torch.linspace(0, 1, options.steps + 1)[:, None])
    if options.task == "analogy":
        minus, plus = space.encode([tidy(options.minus), tidy(options.plus)])
        codes = codes + options.degree * (plus - minus)
    return codes.repeat_interleave(options.count, 0)


def _sentences(options: LatentOptions) -> list[str]:
    """An empty line is kept, so that result i belongs to line i."""
    if options.input is None:
        return [tidy(options.prompt)]
    sentences = [tidy(line) for line in input_lines(options.input)]
    if not any(sentences):
        raise UserError(f"--input {options.input} has no usable line. It should hold one sentence a line.")
    if empty := sentences.count(""):
        notice(f"warning: --input has {count(empty, 'empty line')}; each is taken as a sentence of no words.")
    return sentences
