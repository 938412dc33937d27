"""Tiny models with real tokenizers, which have learned the same kind of text, each in its own tokens."""

import functools
import json
import random

import torch
from tiny import fit, stock_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

END = "<|end|>"
# A sentence has one phrase from each line. Within a phrase the text can be guessed, and between them it cannot.
PHRASES = (
    ("The lighthouse keeper", "Her grandmother's neighbour", "A très célèbre pâtissier"),
    (" quietly measured", " never understood", " photographed 1234"),
    (" the harbour of 横浜市", " several umbrellas 🌂🌧", " def area(r):\n    return r * r"),
    (". ", "!\n\n", END),
)
# The kind of each tokenizer, and how many merges it has. With few, most characters outside ASCII take several tokens.
TOKENIZERS = {
    "bpe": ("byte-level", 130),
    "small bpe": ("byte-level", 70),
    "pieces": ("sentencepiece", 110),
    "small pieces": ("sentencepiece", 50),
}


def sentences(count, seed):
    rng = random.Random(seed)
    return "".join(rng.choice(phrases) for _ in range(count) for phrases in PHRASES)


def _byte_level(corpus, merges):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=257 + merges, initial_alphabet=alphabet, special_tokens=[END])
    backend.train_from_iterator(corpus, trainer)
    return backend


def _sentencepiece(corpus, merges):
    """As Llama 2's: it adds a first token and a space, and spells all that is not ASCII in bytes."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    corpus = [word for line in corpus for word in line.encode("ascii", "ignore").decode().split()]
    trainer = trainers.BpeTrainer(vocab_size=45 + merges, special_tokens=[END, "<s>"])
    backend.train_from_iterator(corpus, trainer)
    trained = json.loads(backend.to_str())["model"]
    vocab = trained["vocab"] | {f"<0x{byte:02X}>": len(trained["vocab"]) + byte for byte in range(256)}
    backend.model = models.BPE(vocab, list(map(tuple, trained["merges"])), byte_fallback=True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return backend


@functools.cache
def tokenizer_for(name):
    kind, merges = TOKENIZERS[name]
    corpus = sentences(300, seed=0).split(END)
    if kind == "byte-level":
        return PreTrainedTokenizerFast(tokenizer_object=_byte_level(corpus, merges), pad_token=END)
    return PreTrainedTokenizerFast(tokenizer_object=_sentencepiece(corpus, merges), pad_token=END, bos_token="<s>")


@functools.cache
def writer(name, family="llama", positions=512):
    """Returns a stock model with the tokenizer of this `name`. Tests share it."""
    tokenizer = tokenizer_for(name)
    ids = torch.tensor(tokenizer.encode(sentences(400, seed=1)))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = stock_model(family, vocab_size=len(tokenizer), max_position_embeddings=positions)
        rows = ids.unfold(0, min(64, positions), 1)
        return fit(model, lambda: rows[torch.randint(len(rows), (6,))], 120)


def save_writer(name, folder, *settings):
    writer(name, *settings).save_pretrained(folder)
    tokenizer_for(name).save_pretrained(folder)
    return folder


def prompt_for(name, count=2, seed=5):
    return torch.tensor([tokenizer_for(name).encode(sentences(count, seed) + "The")])
