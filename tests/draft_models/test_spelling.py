"""Tokens as bytes, and a text as a draft model with other tokens reads it."""

import itertools
import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend
from writers import END, TOKENIZERS, sentences, tokenizer_for

from modeling_tidar.draft_models.readers import Prediction, TextReader
from modeling_tidar.draft_models.spelling import Spelling

PAIRS = list(itertools.permutations(TOKENIZERS, 2))
TEXT = sentences(12, seed=3) + f"{END}  tabs\t and ünknown ☃ ones \n"


def spelled(name, text):
    """Returns the bytes that a text's tokens stand for. SentencePiece puts a space first."""
    return (" " if "pieces" in name else "").encode() + text.encode()


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_bytes_of_a_texts_tokens_are_the_text(name):
    tokenizer = tokenizer_for(name)
    tokens, spelling = tokenizer.encode(TEXT, add_special_tokens=False), Spelling(tokenizer)
    assert spelling.text_of(tokens) == spelled(name, TEXT)
    assert b"\xe2" in map(spelling.bytes_of, tokens)  # A token ends within the snowman.
    assert spelling.bytes_of(len(tokenizer) + 3) == b""


@pytest.mark.parametrize(("model", "draft"), PAIRS)
def test_a_reader_holds_the_very_text_however_it_arrives(model, draft):
    rng, spellings = random.Random(0), (Spelling(tokenizer_for(model)), Spelling(tokenizer_for(draft)))
    tokens = tokenizer_for(model).encode(TEXT, add_special_tokens=False)
    for first in range(1, 40, 3):
        reader, end = TextReader(tokens[:first], *spellings), first
        while end < len(tokens):
            held = spellings[1].text_of([*reader.settled, *reader.line]).removeprefix(b"<s>")
            assert held.lstrip(b" ") == spellings[0].text_of(tokens[:end]).lstrip(b" ")
            more = rng.randint(1, 5)
            reader.extend(tokens[end : end + more])
            end += more


def test_spaces_and_bytes_are_spelled_though_a_slow_tokenizer_does_not_decode_them(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    settings = {"model_type": "bpe", "vocab_size": 340, "byte_fallback": True, "minloglevel": 2}
    corpus = iter(sentences(50, seed=0).split(END))
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=corpus, model_prefix=tmp_path / "pieces", **settings)
    tokenizer, text = SentencePieceBackend(vocab_file=str(tmp_path / "pieces.model")), "The light ☃ house"
    assert Spelling(tokenizer).text_of(tokenizer.encode(text, add_special_tokens=False)) == spelled("pieces", text)


def test_text_that_the_draft_model_has_no_tokens_for_is_not_tokenized_again_and_again(monkeypatch):
    backend = Tokenizer(models.BPE({"a": 0}, []))
    backend.decoder = decoders.Fuse()
    only_a = PreTrainedTokenizerFast(tokenizer_object=backend)
    model, draft = Spelling(tokenizer_for("bpe")), Spelling(only_a)
    reader, lengths, encode = TextReader(model.encode(b"a"), model, draft), [], draft.encode
    monkeypatch.setattr(draft, "encode", lambda text: lengths.append(len(text)) or encode(text))
    for _ in range(100):
        reader.extend(model.encode(b"z"))
    assert reader.line == (0,) and max(lengths) < 10


@pytest.mark.parametrize(("model", "draft"), PAIRS)
def test_a_draft_model_that_knows_the_text_gives_the_models_tokens(model, draft):
    """The few misses are tokens that go on past a sign, such as "a(r", which only a far longer look would show."""
    spellings = Spelling(tokenizer_for(model)), Spelling(tokenizer_for(draft))
    tokens = tokenizer_for(model).encode(TEXT, add_special_tokens=False)
    known = tokenizer_for(draft).encode(TEXT, add_special_tokens=False)
    sequels = {spellings[1].text_of(known[:end]).lstrip(b" "): known[end] for end in range(len(known))}

    def text_before(reader, line):
        return spellings[1].text_of([*reader.settled, *line]).removeprefix(b"<s>").lstrip(b" ")

    def run(reader, line):
        for part in (line[:-1], line):
            text = text_before(reader, part)
            logits = torch.zeros(len(tokenizer_for(draft)))
            logits[sequels.get(text, 0)] = 30.0
            reader.predictions[part] = Prediction([(sequels.get(text, 0), 1.0)], logits, logits[:0])

    reader, hits = TextReader(tokens[:8], *spellings), []
    for token in tokens[8:-8]:
        for _ in range(12):
            reading = reader.read(())
            favourite = max(reading.offer, key=reading.offer.get, default=None)
            if line := reading.unread or reading.unfinished.get(favourite):
                run(reader, line)
        if text_before(reader, reader.line[:-1]) in sequels:  # Otherwise it would have to take back several tokens.
            hits.append(favourite == token)
        reader.extend([token])
    assert len(hits) > 0.6 * len(tokens) and sum(hits) > 0.9 * len(hits)
