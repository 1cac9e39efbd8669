"""ESM-2 (Lin et al. 2023) on packed sequences. Attributes have the checkpoints' names."""

import os
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from stoker.errors import WeightsError
from stoker.esm.model.architecture import DEFAULT_MODEL, MASK, TOKENS, Architecture, find_model
from stoker.esm.model.attention import RotaryPositions, attend, rotary_positions
from stoker.esm.model.packing import Packed, map_in_batches, within_budget
from stoker.weights import VarBuilder, embedding, layer_norm, linear

_EMBEDDING = "embeddings.word_embeddings"
_UNMASKED_IN_TRAINING = 1 - 0.15 * 0.8  # the fraction of tokens that were not <mask>
_MAX_TOKENS_AT_ONCE = 1 << 15  # so that the windows of one huge protein don't exhaust memory
_TRANSFORMERS_5_NORM_NAMES = {
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
}


def _dense(vb: VarBuilder, inputs: int, outputs: int) -> nn.ModuleDict:
    return nn.ModuleDict({"dense": linear(vb / "dense", inputs, outputs)})


class Attention(nn.Module):
    def __init__(self, vb: VarBuilder, architecture: Architecture) -> None:
        super().__init__()
        width, self.heads = architecture.width, architecture.heads
        self.LayerNorm = layer_norm(vb / "LayerNorm", width, eps=architecture.eps)
        self.self = nn.ModuleDict(
            {name: linear(vb / "self" / name, width, width) for name in ("query", "key", "value")}
        )
        self.output = _dense(vb / "output", width, width)

    def forward(self, hidden: Tensor, positions: RotaryPositions) -> Tensor:
        normed = self.LayerNorm(hidden)
        query, key, value = (
            project(normed).unflatten(1, (self.heads, -1)) for project in self.self.values()
        )
        change: Tensor = self.output["dense"](attend(query, key, value, positions).flatten(1))
        return change


class Layer(nn.Module):
    def __init__(self, vb: VarBuilder, architecture: Architecture) -> None:
        super().__init__()
        width, feed_forward = architecture.width, architecture.feed_forward
        self.attention = Attention(vb / "attention", architecture)
        self.LayerNorm = layer_norm(vb / "LayerNorm", width, eps=architecture.eps)
        self.intermediate = _dense(vb / "intermediate", width, feed_forward)
        self.output = _dense(vb / "output", feed_forward, width)

    def forward(self, hidden: Tensor, positions: RotaryPositions) -> Tensor:
        hidden = hidden + self.attention(hidden, positions)
        widened = gelu(self.intermediate["dense"](self.LayerNorm(hidden)))
        output: Tensor = hidden + self.output["dense"](widened)
        return output


class LayerStack(nn.Module):
    def __init__(self, vb: VarBuilder, architecture: Architecture) -> None:
        super().__init__()
        layers = (Layer(vb / "layer" / index, architecture) for index in range(architecture.layers))
        self.layer = nn.ModuleList(layers)
        self.emb_layer_norm_after = layer_norm(
            vb / "emb_layer_norm_after", architecture.width, eps=architecture.eps
        )

    def forward(self, hidden: Tensor, positions: RotaryPositions, depths: Sequence[int]) -> Tensor:
        """The hidden states after each of `depths` layers, side by side."""
        kept = {0: hidden}
        for depth, layer in enumerate(self.layer[: max(depths)], 1):
            hidden = layer(hidden, positions)
            if depth in depths:
                kept[depth] = (
                    self.emb_layer_norm_after(hidden) if layer is self.layer[-1] else hidden
                )
        return torch.cat([kept[depth] for depth in depths], dim=1)


class Rotary(nn.Module):
    inv_freq: Tensor

    def __init__(self, vb: VarBuilder, head_size: int) -> None:
        super().__init__()
        # The published values were rounded to float16, and the models have learned those.
        # Each version of transformers saves them under another name.
        if stored := [name for name in vb.names() if name.endswith(".inv_freq")]:
            inv_freq = vb.get(stored[0], head_size // 2, dtype=torch.float32)
        else:
            inv_freq = 1 / 10_000 ** (torch.arange(0, head_size, 2, device=vb.device) / head_size)
        self.register_buffer("inv_freq", inv_freq)


class Trunk(nn.Module):
    """From tokens to hidden states: the model without its head."""

    def __init__(self, vb: VarBuilder, architecture: Architecture) -> None:
        super().__init__()
        vb = vb if f"{_EMBEDDING}.weight" in vb else vb / "esm"
        if "encoder.layer.0.LayerNorm.gamma" in vb:
            vb = vb.rename(_TRANSFORMERS_5_NORM_NAMES)
        self.architecture = architecture
        self.embeddings = nn.ModuleDict(
            {"word_embeddings": embedding(vb / _EMBEDDING, len(TOKENS), architecture.width)}
        )
        self.rotary_emb = Rotary(vb, architecture.width // architecture.heads)
        self.encoder = LayerStack(vb / "encoder", architecture)

    @property
    def device(self) -> torch.device:
        return self.rotary_emb.inv_freq.device

    def forward(self, batch: Packed, layer: int | Sequence[int] = -1) -> Tensor:
        """[tokens, width], or for several layers [tokens, layers * width]."""
        layers = layer if isinstance(layer, Sequence) else [layer]
        depths = list(map(self.architecture.resolve_layer, layers))
        hidden = self.embeddings["word_embeddings"](batch.tokens)
        if self.architecture.token_dropout:
            scale = (batch.tokens != MASK) * _UNMASKED_IN_TRAINING / (1 - batch.masked_share)
            hidden = (hidden * scale[:, None]).to(hidden.dtype)
        groups = list(within_budget(batch.lengths, int, _MAX_TOKENS_AT_ONCE))
        outputs = [
            self.encoder(part, rotary_positions(lengths, self.rotary_emb.inv_freq), depths)
            for lengths, part in zip(groups, hidden.split(list(map(sum, groups))), strict=True)
        ]
        return torch.cat(outputs)


class LanguageHead(nn.Module):
    def __init__(self, vb: VarBuilder, architecture: Architecture) -> None:
        super().__init__()
        self.dense = linear(vb / "dense", architecture.width, architecture.width)
        self.layer_norm = layer_norm(vb / "layer_norm", architecture.width, eps=architecture.eps)
        self.bias = nn.Parameter(vb.get("bias", len(TOKENS)))

    def forward(self, hidden: Tensor, token_embeddings: Tensor) -> Tensor:
        normed = self.layer_norm(gelu(self.dense(hidden)))
        return nn.functional.linear(normed, token_embeddings, self.bias)


class Esm2(nn.Module):
    """`Esm2.load("8M").embed(["MKTAYIAKQR"])` gives a row for each sequence.

    For gradients, masks or logits: `hidden = model(batch := model.pack(sequences))`.
    """

    TOKENS = TOKENS  # the order of the logits

    def __init__(self, vb: VarBuilder, architecture: Architecture) -> None:
        super().__init__()
        is_stored = any(f"{prefix}{_EMBEDDING}.weight" in vb for prefix in ("", "esm."))
        has_head = "lm_head.bias" in vb or not is_stored
        self.architecture = architecture
        self.esm = Trunk(vb, architecture)
        self.lm_head = LanguageHead(vb / "lm_head", architecture) if has_head else None

    @classmethod
    def load(
        cls,
        name: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Self:
        """By size (`8M`), by a key of MODELS, by Hub id, or from a folder such as a run's."""
        source, architecture = find_model(name)
        return cls(VarBuilder.open(source, device=device, dtype=dtype), architecture)

    def pack(self, sequences: Sequence[str]) -> Packed:
        """A batch on the model's device. Sequences past 1,022 residues become windows."""
        return Packed.of(sequences).to(self.esm.device)

    def forward(self, batch: Packed, layer: int = -1) -> Tensor:
        """[tokens, width]. Layers are numbered as in transformers: only the last is normalised."""
        hidden: Tensor = self.esm(batch, layer)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, 33], from the last layer's hidden states."""
        if self.lm_head is None:
            raise WeightsError("These weights have no lm_head, so they give embeddings only.")
        logits: Tensor = self.lm_head(hidden, self.esm.embeddings["word_embeddings"].weight)
        return logits

    @torch.no_grad()
    def embed(self, sequences: Sequence[str], layer: int = -1) -> Tensor:
        """[sequences, width]: the mean over each one's residues, for any number of sequences."""
        means = map_in_batches(
            lambda batch: batch.mean(self(batch, layer)), sequences, self.esm.device
        )
        return torch.stack(means)
