"""Padding sequences of different lengths, ready for `pack_padded_sequence`."""

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

from stoker import DataLoader


def pad(sequences: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    return pad_sequence(sequences, batch_first=True), lengths


if __name__ == "__main__":
    sentences = [torch.randint(1, 100, (length,)) for length in (5, 2, 7, 3, 4, 1)]
    embed, rnn = torch.nn.Embedding(100, 8), torch.nn.GRU(8, 16, batch_first=True)
    for tokens, lengths in DataLoader(sentences, batch_size=3, collate_fn=pad, num_workers=2):
        packed = pack_padded_sequence(
            embed(tokens), lengths, batch_first=True, enforce_sorted=False
        )
        _, hidden = rnn(packed)
        print(f"lengths {lengths.tolist()}, padded {[*tokens.shape]}, hidden {[*hidden.shape]}")
