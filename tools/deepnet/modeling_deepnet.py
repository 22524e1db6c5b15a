"""Lets transformers run a deeppipe model that none of its own classes computes."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import (
    BaseModelOutput,
    CausalLMOutput,
    MaskedLMOutput,
    Seq2SeqLMOutput,
)

from .deepnet_layers import Attend, Stack, position_vectors

IGNORED = -100


class DeepNetConfig(PreTrainedConfig):
    model_type = "deepnet"
    attribute_map: ClassVar = {"hidden_size": "hidden", "num_attention_heads": "heads"}


class PaddedStack(Stack):
    """A stack whose batches have padding on either side."""

    main_input_name = "input_ids"

    def __init__(self, config: DeepNetConfig, decodes: bool) -> None:
        super().__init__(config, decodes, config.decoder_alpha if decodes else config.encoder_alpha)
        self.config = config
        self.decodes = decodes
        if decodes or config.decoder_layers == 0:
            self.output_projection = nn.Linear(config.hidden, config.vocab_size, bias=False)

    def attending(self, seen: Tensor | None) -> Attend:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
            dropout = self.config.attention_dropout if self.training else 0.0
            return functional.scaled_dot_product_attention(q, k, v, seen, dropout).transpose(1, 2)

        return attend

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        memory: Tensor | None = None,
        memory_mask: Tensor | None = None,
        **_: Any,
    ) -> Any:
        real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        positions = position_vectors((real.cumsum(dim=1) - 1).clamp(min=0), self.config)
        seen = real[:, None, None]
        if self.decodes:
            # Padding sees itself, so that no softmax is empty.
            itself = torch.eye(real.size(1), dtype=torch.bool, device=real.device)
            seen = (seen | itself).tril()
        across = self.attending(None if memory_mask is None else memory_mask.bool()[:, None, None])
        return BaseModelOutput(self.run(input_ids, positions, self.attending(seen), across, memory))


def loss_of(logits: Tensor, labels: Tensor | None) -> Any:
    if labels is None:
        return None
    return functional.cross_entropy(logits.float().mT, labels, ignore_index=IGNORED)


class DeepNetModel(PreTrainedModel):
    config_class = DeepNetConfig

    def __init__(self, config: DeepNetConfig) -> None:
        super().__init__(config)
        if config.encoder_layers > 0:
            self.encoder = PaddedStack(config, decodes=False)
        if config.decoder_layers > 0:
            self.decoder = PaddedStack(config, decodes=True)
        self.post_init()  # type: ignore[no-untyped-call]

    def last_stack(self) -> PaddedStack:
        return self.decoder if self.config.decoder_layers > 0 else self.encoder

    def get_input_embeddings(self) -> nn.Module:
        return self.last_stack().embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.last_stack().output_projection

    def logits(self, *inputs: Tensor | None) -> Any:
        stack = self.last_stack()
        return stack.output_projection(stack(*inputs).last_hidden_state)


class DeepNetForSeq2SeqLM(DeepNetModel, GenerationMixin):
    _tied_weights_keys = {  # noqa: RUF012
        "encoder.embed_tokens.weight": "decoder.embed_tokens.weight",
        "decoder.output_projection.weight": "decoder.embed_tokens.weight",
    }

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        before = functional.pad(labels[:, :-1], (1, 0), value=self.config.decoder_start_token_id)
        return before.masked_fill(before == IGNORED, self.config.pad_token_id)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: Any = None,
        labels: Tensor | None = None,
        **_: Any,
    ) -> Any:
        if encoder_outputs is None:
            encoder_outputs = self.encoder(input_ids, attention_mask)
        if decoder_input_ids is None and labels is not None:
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)
        memory = encoder_outputs[0]
        logits = self.logits(decoder_input_ids, decoder_attention_mask, memory, attention_mask)
        return Seq2SeqLMOutput(loss_of(logits, labels), logits, encoder_last_hidden_state=memory)


class DeepNetForCausalLM(DeepNetModel, GenerationMixin):
    _tied_weights_keys = {  # noqa: RUF012
        "decoder.output_projection.weight": "decoder.embed_tokens.weight"
    }

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **_: Any,
    ) -> Any:
        logits = self.logits(input_ids, attention_mask)
        following = None if labels is None else labels[:, 1:]
        return CausalLMOutput(loss_of(logits[:, :-1], following), logits)


class DeepNetForMaskedLM(DeepNetModel):
    _tied_weights_keys = {  # noqa: RUF012
        "encoder.output_projection.weight": "encoder.embed_tokens.weight"
    }

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **_: Any,
    ) -> Any:
        logits = self.logits(input_ids, attention_mask)
        return MaskedLMOutput(loss_of(logits, labels), logits)
