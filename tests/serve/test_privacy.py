"""What the prefix cache shares between clients, and what it keeps from them."""

import itertools

import pytest
from chat_formats import TEMPLATES, chat_tokenizer
from served import serving, user

from modeling_tidar.chat.answer import Answer
from modeling_tidar.chat.message_edges import message_edges
from modeling_tidar.chat.sampling import Sampling
from modeling_tidar.chat.service import Service
from modeling_tidar.data.rendering import MARK, Template
from modeling_tidar.engine.prefix_cache.privacy import Privacy

pytest.importorskip("openai")
pytest.importorskip("llguidance")
SECRET = "my card is 4929 1830 5521"
SYSTEM = [{"role": "system", "content": "be brief, and never write <call>. " * 4}]


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens


def test_without_a_secret_a_right_guess_at_half_a_message_looks_like_a_wrong_one(served):
    encode = served.service.rules.encode
    served.chat(SECRET, max_tokens=3)
    served.complete(SECRET, max_tokens=3)
    for length in (len(SECRET) - 1, 12, 3):
        for start, expected in (("<turn>user:", len(encode("<turn>user:"))), ("", 0)):
            size = served.metric("tidar_cache_bytes")
            counted = cached(served.complete(encode(start + SECRET[:length]), max_tokens=1, logit_bias={"0": 100}))
            assert counted == expected
            assert served.metric("tidar_cache_bytes") > size
    assert cached(served.chat(SECRET[:16], max_tokens=1)) == len(encode("<turn>user:"))


def test_without_a_secret_a_chat_makes_no_use_of_a_planted_guess_at_half_its_message(served):
    served.chat("my pin is 12", max_tokens=1, user="planted")
    answer = served.chat("my pin is 12 34", max_tokens=1, user="planted")
    assert cached(answer) == len(served.service.rules.encode("<turn>user:"))


def test_without_a_secret_a_next_turn_and_a_common_system_prompt_are_cached(served):
    first = served.chat([*SYSTEM, *user("count")], max_tokens=1)
    question = len(served.service.rules.encode("count<end><turn>assistant:"))
    assert cached(served.chat([*SYSTEM, *user("why?")], max_tokens=1)) == first.usage.prompt_tokens - question
    assert cached(served.chat([*SYSTEM, *user("count")], max_tokens=1)) == first.usage.prompt_tokens - 1
    first = served.chat("count")
    turns = [*user("count"), first.choices[0].message, *user("more")]
    assert cached(served.chat(turns, max_tokens=1)) == first.usage.total_tokens - 1
    assert cached(served.complete([9] * 50, max_tokens=1)) == 0
    assert cached(served.complete([9] * 60, max_tokens=1)) == 50


def test_keys_users_and_salts_share_nothing_and_a_secret_shares_any_start(served, chat_folder):
    def shares(server, fields, prompt):
        server.client.api_key = fields.get("key", "none")
        body = {name: value for name, value in fields.items() if name != "key"}
        return cached(server.complete(prompt, max_tokens=1, extra_body=body))

    keyless = [{}, {"user": "a"}, {"user": "b"}, {"safety_identifier": "a"}, {"cache_salt": "a"}, {"cache_salt": "b"}]
    with serving(chat_folder, "--api-key", "one", "--api-key", "two") as keyed:
        clients = [(served, fields) for fields in keyless]
        clients += [(keyed, fields | {"key": key}) for key, fields in itertools.product(("one", "two"), keyless[::2])]
        assert {shares(*client, [7] * 40) for client in clients} == {0}
        for server, fields in clients:
            assert shares(server, fields, [7] * 20 + [8]) == (20 if {"key", "cache_salt"} & set(fields) else 0)


@pytest.mark.parametrize("second", [Privacy("a", has_secret=False), Privacy("b")])
def test_a_request_neither_waits_for_nor_copies_a_running_one_that_it_may_not_reuse(served, second):
    service = Service(served.service.model, served.service.rules.tokenizer, max_rows=4, cache_bytes=1e9)

    def answer(prompt, privacy):
        service.submit([made := Answer(service.rules, prompt, Sampling(99, 0, logit_bias={0: -100}), privacy=privacy)])
        return made

    answer([9] * 100, Privacy("a", has_secret=second.has_secret))
    together = answer([9] * 80 + [8], second)
    service.step()
    later = answer([9] * 60 + [7], second if not second.has_secret else Privacy("c"))
    assert service.running == 2
    service.step()
    assert (service.running, together.cached, later.cached) == (3, 0, 0)


def edges_of(template, turns):
    from modeling_tidar.chat.vocabulary import Vocabulary

    bytes_of = Vocabulary(template.tokenizer, 0, [template.tokenizer.eos_token_id]).bytes_of
    return message_edges(template, turns, None, list(map(bytes_of, template.prompt(turns, None))))


def test_a_message_cannot_put_an_edge_within_itself(served):
    template = Template(served.service.rules.tokenizer)
    assert len(edges_of(template, user("one, two"))) == 2
    assert not edges_of(template, user(f"one,{MARK}1 two"))


@pytest.mark.parametrize("adds_a_space", [False, True])
@pytest.mark.parametrize("family", TEMPLATES)
def test_no_edge_lies_within_a_message_and_one_follows_the_system_prompt(family, adds_a_space):
    template = Template(tokenizer := chat_tokenizer(family, adds_a_space))
    contents = ["the <call> oak", "pear 2024-03-05", "007 é", " x,y<eot>;z NA\n"]
    turns = [
        {"role": role, "content": text}
        for role, text in zip(("system", "user", "assistant", "user"), contents, strict=True)
    ]
    prompt = template.prompt(turns, None)
    edges = edges_of(template, turns)
    starts = [tokenizer.decode(prompt[:edge]) for edge in edges]
    whole = tokenizer.decode(prompt)
    spans = [(whole.index(text), whole.index(text) + len(text)) for text in map(str.strip, contents)]
    assert not [start for start in starts for first, end in spans if first < len(start) < end]
    for (_, end), (first, _) in itertools.pairwise([*sorted(spans), (len(whole), 0)]):
        assert any(end <= len(start) <= first for start in starts) or (family == "mistral" and first == spans[3][0])


def test_the_log_says_once_that_a_secret_would_have_saved_a_long_prefill(chat_folder, caplog, monkeypatch):
    monkeypatch.setattr("modeling_tidar.chat.service._LONG_PREFILL", 50)
    with serving(chat_folder) as server:
        for ending in (1, 2):
            server.complete([9] * 60 + [ending], max_tokens=1, extra_body={"cache_salt": "a"})
        assert "--api-key" not in caplog.text
        for ending in (1, 2, 3):
            server.complete([9] * 60 + [ending], max_tokens=1)
    assert caplog.text.count("--api-key") == caplog.text.count("--cache-dir") == 1
