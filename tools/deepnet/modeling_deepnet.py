"""Lets transformers run a deeppipe model that none of its own classes computes."""

import itertools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import (
    BaseModelOutput,
    CausalLMOutputWithPast,
    MaskedLMOutput,
    Seq2SeqLMOutput,
)

from .deepnet_layers import Attend, Stack, position_vectors
from .deepnet_streams import StreamGates  # noqa: F401 (transformers copies what is imported here)

IGNORED = -100
# Under this name, earlier versions of transformers 5 give the cache.
EARLIER_CACHE_NAME = "past_key_values"


class DeepNetConfig(PreTrainedConfig):
    model_type = "deepnet"
    attribute_map: ClassVar = {
        "hidden_size": "hidden",
        "num_attention_heads": "heads",
        "num_hidden_layers": "decoder_layers",
    }
    keys_to_ignore_at_inference: ClassVar = ["cache", EARLIER_CACHE_NAME]


class PaddedStack(Stack):
    """A stack whose batches have padding on either side."""

    main_input_name = "input_ids"

    def __init__(self, config: DeepNetConfig, decodes: bool) -> None:
        super().__init__(config, decodes, config.decoder_alpha if decodes else config.encoder_alpha)
        self.config = config
        self.decodes = decodes
        if decodes or config.decoder_layers == 0:
            self.output_projection = nn.Linear(config.hidden, config.vocab_size, bias=False)

    def attending(self, seen: Tensor | None, cache: Any = None) -> Attend:
        """Each layer calls the result once, in order."""
        layers = itertools.count()

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
            if cache is not None:
                k, v = cache.update(k, v, next(layers))
            dropout = self.config.attention_dropout if self.training else 0.0
            return functional.scaled_dot_product_attention(
                q, k, v, seen, dropout, enable_gqa=q.size(1) > k.size(1)
            ).transpose(1, 2)

        return attend

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        memory: Tensor | None = None,
        memory_mask: Tensor | None = None,
        cache: Any = None,
        **_: Any,
    ) -> Any:
        """With a cache, `attention_mask` also covers the tokens that it holds."""
        past = 0 if cache is None else cache.get_seq_length()
        if attention_mask is None:
            attention_mask = input_ids.new_ones(input_ids.size(0), past + input_ids.size(1))
        real = attention_mask.bool()
        positions = position_vectors((real.cumsum(dim=1) - 1).clamp(min=0)[:, past:], self.config)
        seen = real[:, None, None]
        if self.decodes:
            keys = torch.arange(real.size(1), device=real.device)
            queries = keys[past:, None]
            # Padding sees itself, so that no softmax is empty.
            seen = (seen & (keys <= queries)) | (keys == queries)
        own = self.attending(seen, cache)
        across = self.attending(None if memory_mask is None else memory_mask.bool()[:, None, None])
        return BaseModelOutput(self.run(input_ids, positions, own, across, memory))


def loss_of(logits: Tensor, labels: Tensor | None, options: dict[str, Any]) -> Any:
    """When a Trainer adds up several batches, it says how many labels they have in all."""
    if labels is None:
        return None
    total = functional.cross_entropy(logits.float().mT, labels, reduction="sum")
    return total / (options.get("num_items_in_batch") or (labels != IGNORED).sum())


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

    def logits(self, *inputs: Any) -> Any:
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
        cache: Any = None,
        use_cache: bool = False,
        **options: Any,
    ) -> Any:
        cache = options.get(EARLIER_CACHE_NAME, cache)
        if use_cache and cache is None:
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        if encoder_outputs is None:
            encoder_outputs = self.encoder(input_ids, attention_mask)
        if decoder_input_ids is None and labels is not None:
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)
        memory = encoder_outputs[0]
        own = getattr(cache, "self_attention_cache", cache)
        logits = self.logits(decoder_input_ids, decoder_attention_mask, memory, attention_mask, own)
        loss = loss_of(logits, labels, options)
        return Seq2SeqLMOutput(loss, logits, cache, encoder_last_hidden_state=memory)


class DeepNetForCausalLM(DeepNetModel, GenerationMixin):
    _tied_weights_keys = {  # noqa: RUF012
        "decoder.output_projection.weight": "decoder.embed_tokens.weight"
    }

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        cache: Any = None,
        use_cache: bool = False,
        **options: Any,
    ) -> Any:
        cache = options.get(EARLIER_CACHE_NAME, cache)
        if use_cache and cache is None:
            cache = DynamicCache()
        logits = self.logits(input_ids, attention_mask, None, None, cache)
        loss = loss_of(logits[:, :-1], None if labels is None else labels[:, 1:], options)
        return CausalLMOutputWithPast(loss, logits, cache)


class DeepNetForMaskedLM(DeepNetModel):
    _tied_weights_keys = {  # noqa: RUF012
        "encoder.output_projection.weight": "encoder.embed_tokens.weight"
    }

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> Any:
        logits = self.logits(input_ids, attention_mask)
        return MaskedLMOutput(loss_of(logits, labels, options), logits)
