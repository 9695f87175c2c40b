import pytest

from runyard.spec.goals import goal_of_name

NAMES = {
    "maximize": "val/accuracy mAP mAP@0.5 metrics/mAP50-95(B) top1 top_5 acc1 valAcc episodic_return "
    "mIoU AP50 rollout/ep_rew_mean eval_f1 rougeL bleu_de_en_valid exact_match pass@1 ndcg@10 log_likelihood "
    "rewards/accuracies val_acc_step dice_coef",
    "minimize": "loss reward_loss loss_iou Loss/val top1_error fid_score valid/perplexity val_wer RMSE "
    "neg_log_likelihood cross_entropy valid/loss@accuracy.txt",
    "unknown": "x lr epoch elbo kl entropy accumulation mapping tower backtrack loss_scale reward_std "
    "accuracy_drop neg_mean_squared_error rewards/rejected Loss/iou num_errors time_to_accuracy reward_kl",
}


@pytest.mark.parametrize("goal", NAMES)
def test_direction_follows_from_a_name_word_by_word(goal):
    assert [name for name in NAMES[goal].split() if (goal_of_name(name) or "unknown") != goal] == []
