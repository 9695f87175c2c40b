"""What a printed name stands for: a counter, a result, a setting, or a split of the data."""

import functools
import re
from typing import Literal

Role = Literal["step", "batch", "epoch", "result", "rate", "timing", "setting", "unknown"]


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


SPLITS = {
    **dict.fromkeys(_set("train training trn"), "train"),
    **dict.fromkeys(
        _set("val valid validation validate validating eval evaluation evaluate evaluating dev"), "valid"
    ),
    **dict.fromkeys(_set("test testing"), "test"),
}
# Of two in one line, the earlier one here is the step.
STEPS = (
    "globalstep numupdates totaltimesteps numtimesteps step trainstep trainingstep globaliter iter "
    "iteration iterationstep niter itr it update timestep timesteps updates totalsteps iters iterations "
    "steps "
).split()
_BATCHES = _set("batch batches batchidx batchid minibatch")
_EPOCHS = _set("epoch ep epo epch episode round generation")
_RESULTS = _set(
    "loss losses acc accuracy accu ppl perplexity xent nll bpc bpb bpd elbo kl kld mse rmse mae mape msle "
    "bleu rouge rougel meteor cider wer cer auc auroc auprc aucpr ap map mrr ndcg iou miou dice psnr ssim "
    "lpips fid precision prec recall fscore fmeasure score reward rewards rew return returns error err cost "
    "likelihood logloss mlogloss entropy hits sensitivity specificity mcc kappa pearson spearman f1 r2 top1 "
    "top5 objective winrate success"
)
_SETTINGS = _set(
    "weight weights coef coeff coefficient lambda lam scale scaling factor type fn func function interval "
    "freq frequency every threshold thresh thres smoothing gamma alpha beta eps epsilon num n max min "
    "patience size dim dims seed dropout decay momentum warmup layer layers head heads embd hidden epochs "
    "workers len length vocab depth width channels rank port id version params parameters gpu gpus device "
    "steps iters iterations accumulation clip margin temperature tol tolerance bs batchsize wd classes use "
    "mixed ratio start limit pid code delta bias samples examples w"
)
_OF_A_RESULT = _set("max min gpu layer head samples w bias depth length len rank")  # as in `max_reward`
_EVERYDAY = _set("cost score return returns success map objective error recall")
_TECHNICAL = _set("mean avg squared absolute relative reconstruction episode episodic") | SPLITS.keys()
_TIMINGS = _set(
    "time eta elapsed took speed fps sps throughput runtime duration mem memory sec s ms dt wall mfu"
)
_PLAIN = _set("avg average mean total final batch step epoch running") | SPLITS.keys()
MOST_NAMES = 1000  # of one log: a script that prints ids as names must not grow the record without end
BEST = r"(?:best|highest|lowest|optimal|top(?= (?:result|model|score|performance|epoch|val|test|so far)))"
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")


def words_of(name: str) -> list[str]:
    """`valLoss` and `val_loss` have the same words. `mAP` and `F1` are words too."""
    whole = re.findall(r"[^\W_]+", name.lower().replace("top-", "top").replace("top_", "top"))
    known = [word for word in whole if word in _RESULTS]
    return list(dict.fromkeys([*known, *(word.lower() for word in _WORD.findall(name))]))


def squeezed(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


@functools.lru_cache(maxsize=4096)
def role_of(name: str) -> Role:
    whole, words = squeezed(name), set(words_of(name))
    if whole in STEPS:
        return "step"
    if whole in _BATCHES:
        return "batch"
    if whole in _EPOCHS:
        return "epoch"
    if "lr" in words or whole.endswith("learningrate"):
        return "rate"
    if words & _TIMINGS:
        return "timing"
    is_result = bool(words & _RESULTS) or any(word.endswith("loss") for word in words)
    if (words - _OF_A_RESULT if is_result else words) & _SETTINGS:
        return "setting"
    return "result" if is_result else "unknown"


@functools.lru_cache(maxsize=4096)
def split_in(name: str) -> str:
    """The split that a name such as `val_loss` holds."""
    return next((SPLITS[word] for word in words_of(name) if word in SPLITS), "")


@functools.lru_cache(maxsize=4096)
def is_telling(letters: str) -> bool:
    """Whether a line with these letters in it may hold a counter or a result."""
    is_named = role_of(letters) in ("step", "batch", "epoch", "result")
    return is_named or letters.lower() in SPLITS or f"{letters.lower()}1" in _RESULTS or letters in ("r", "R")


def is_plain_result(name: str) -> bool:
    """`val_loss` is never a setting, but `aux_loss` may be that loss's weight."""
    words = re.findall(r"[^\W_]+", name.lower())
    return role_of(name) == "result" and sum(word not in _PLAIN for word in words) == 1


def is_everyday(name: str) -> bool:
    """Whether ordinary prose has it too: `total cost`, but not `F1 score` or `mean squared error`."""
    words = set(words_of(name))
    return role_of(name) == "result" and not words & (_RESULTS - _EVERYDAY | _TECHNICAL) and "mAP" not in name


def in_split(name: str, split: str) -> str:
    if not split or split_in(name) or role_of(name) in ("rate", "step", "batch", "epoch"):
        return name
    return f"{split}/{uncapitalised(name)}"


def uncapitalised(word: str) -> str:
    """`Loss` becomes `loss`, while `AUC`, `F1` and `mAP` stay."""
    return word.lower() if word[1:].islower() else word
