"""The peer for Optimus: a plain loop over `transformers`' BERT and GPT-2, with the same loss."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

LATENT_SIZE, FREE_BITS, ADDED_TOKENS = 32, 0.5, 3


class PlainOptimus(nn.Module):
    def __init__(self, attention: str) -> None:
        super().__init__()
        self.bert = transformers.BertModel.from_pretrained(
            "google-bert/bert-base-cased", attn_implementation=attention
        )
        self.gpt2 = transformers.GPT2LMHeadModel.from_pretrained(
            "openai-community/gpt2", attn_implementation=attention, activation_function="gelu_pytorch_tanh"
        )
        config = self.gpt2.config
        table = self.gpt2.resize_token_embeddings(config.vocab_size + ADDED_TOKENS, mean_resizing=False)
        table.weight.data[-ADDED_TOKENS:] = table.weight.data[:-ADDED_TOKENS].mean(0)
        self.posterior = nn.Linear(config.n_embd, 2 * LATENT_SIZE, bias=False)
        self.memory = nn.Linear(LATENT_SIZE, config.n_layer * config.n_embd, bias=False)
        self.embedding = nn.Linear(LATENT_SIZE, config.n_embd, bias=False)
        for layer in (self.posterior, self.memory, self.embedding):
            nn.init.normal_(layer.weight, std=0.02)

    def forward(
        self,
        encoder_tokens: Tensor,
        encoder_present: Tensor,
        decoder_tokens: Tensor,
        decoder_present: Tensor,
        noise: Tensor,
        beta: Tensor,
    ) -> Tensor:
        pooled = self.bert(encoder_tokens, attention_mask=encoder_present).pooler_output
        mean, log_variance = self.posterior(pooled).float().chunk(2, -1)
        latents = mean + (log_variance / 2).exp() * noise
        config, past = self.gpt2.config, transformers.DynamicCache()
        slots = self.memory(latents).view(len(latents), config.n_layer, config.n_head, 1, -1)
        for layer, slot in enumerate(slots.unbind(1)):
            past.update(slot, slot, layer)
        embedded = self.gpt2.transformer.wte(decoder_tokens[:, :-1]) + self.embedding(latents)[:, None]
        logits = self.gpt2(inputs_embeds=embedded, cache=past).logits
        targets = decoder_tokens[:, 1:].masked_fill(~decoder_present[:, 1:], -100)
        nll = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        kl = (mean**2 + log_variance.exp() - log_variance - 1) / 2
        return (nll + beta * (kl * (kl > FREE_BITS)).sum()) / len(latents)


class PlainLoop:
    """At its best on a CPU: fused AdamW, fused GELU, and autocast where the hardware has bf16."""

    def __init__(self, rate: float, *, bf16: bool, attention: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.model, self.bf16 = PlainOptimus(attention).train(), bf16
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate, weight_decay=0, fused=True)

    def step(self, inputs: dict[str, Any]) -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
            loss = self.model(**{name: torch.as_tensor(value) for name, value in inputs.items()})
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()
