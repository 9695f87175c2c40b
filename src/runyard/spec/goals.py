"""What a metric's name says: which end of it is best, and which split it was measured on."""

import functools
import re
from typing import Literal

Goal = Literal["minimize", "maximize"]
Split = Literal["train", "valid", "test"]

_SPELLINGS: dict[str, Goal] = {
    **dict.fromkeys(("min", "minimize", "minimise"), "minimize"),
    **dict.fromkeys(("max", "maximize", "maximise"), "maximize"),
}
_LOWER = frozenset(
    "loss losses error errors err cost regret nll ppl perplexity bpb bpc bpd crossentropy xent logloss mse "
    "rmse mae mape smape msle rmsle wer cer ter eer fpr fnr fid kid fvd lpips ece brier crps epe ade fde "
    "mpjpe latency".split()
)
_HIGHER = frozenset(
    "acc accuracy accuracies f1 fscore precision recall sensitivity specificity auc auroc auprc aupr ap map "
    "iou miou dice jaccard bleu sacrebleu chrf rouge rougel rougelsum meteor cider bertscore psnr ssim ndcg "
    "mrr mcc matthews pearson pearsonr spearman spearmanr kappa r2 em reward rewards rew return returns "
    "success winrate likelihood throughput score".split()
)
# These make a name about something other than quality, as in `loss_scale` or `accuracy_drop`.
_NEITHER = frozenset(
    "scale weight coef coeff lambda std stdev stderr var variance count num step steps threshold gap drop "
    "diff delta change reduction improvement neg negative rejected anomaly lr".split()
)
# These make a score's name about something else, as in `time_to_accuracy` or `reward_kl`.
_NO_SCORE = frozenset("time seconds epochs kl penalty distance entropy".split())
_PHRASES = {
    r"(dice|jaccard)[\W_]*coeff?(?![a-z])": "dice",
    r"neg(ative)?[\W_]*log[\W_]*likelihood": "nll",
    r"cross[\W_]entropy": "xent",
    r"exact[\W_]match|win[\W_]rate|(?<![a-z])(top[_-]?\d+|(pass|hits?)@\d+)": "acc",
    r"[\W_]step$": "",  # Lightning's suffix for a value that is not averaged over the epoch
}
_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "valid"),
    **dict.fromkeys(("test", "testing", "tst"), "test"),
}


def read_goal(text: str) -> Goal | None:
    return _SPELLINGS.get(text)


@functools.lru_cache(maxsize=4096)
def goal_of_name(name: str) -> Goal | None:
    """By the field's usual names, word by word. None for any other name, or one whose parts disagree."""
    for phrase, word in _PHRASES.items():
        name = re.sub(phrase, f" {word} ", name, flags=re.IGNORECASE)
    goals: set[Goal] = set()
    for part in _without_data(name).split("/"):
        words = set(_words(part))
        words |= {word.rstrip("0123456789") for word in words}
        if words & _NEITHER:
            return None
        if words & _LOWER:  # `reward_loss` and `loss_iou` are losses, and `top1_error` is an error
            goals.add("minimize")
        elif words & _HIGHER:
            if words & _NO_SCORE:
                return None
            goals.add("maximize")
    return goals.pop() if len(goals) == 1 else None


def split_of(name: str) -> Split | None:
    found = {_SPLITS[word] for word in _words(_without_data(name)) if word in _SPLITS}
    return "test" if "test" in found else min(found, default=None)


@functools.lru_cache(maxsize=4096)
def measure_of(name: str) -> tuple[str, ...]:
    """A name's words without its split, which `valid/loss` and `test_loss` have in common."""
    return tuple(word for word in _words(name) if word not in _SPLITS)


def _without_data(name: str) -> str:
    """An evaluation on other data is named `valid/loss@FILE`."""
    return name.partition("@")[0]


def _words(name: str) -> list[str]:
    words = []
    for piece in re.findall(r"[^\W_]+", name):
        is_known = piece.lower().rstrip("0123456789") in _LOWER | _HIGHER  # such as mAP and IoU
        words += [piece] if is_known else re.split(r"(?<=[a-z])(?=[A-Z])", piece)
    return [word.lower() for word in words]
