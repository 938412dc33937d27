"""lm-evaluation-harness, through its ordinary `hf` model."""

import json

import pytest
from tiny import make_tokenizer

lm_eval = pytest.importorskip("lm_eval")
pytest.importorskip("lm_eval.tasks")


def test_a_checkpoint_scores_as_its_stock_model_does(guesser, tmp_path):
    rows = [{"question": question, "answer": " d"} for question in ("a b c", "j k", "e f g h i", "c")]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl")}}
    common |= {"test_split": "train", "doc_to_text": "question", "doc_to_target": "answer"}
    stops = {"until": ["t"], "max_gen_toks": 15, "do_sample": False}
    kinds = {"loglikelihood": {}, "loglikelihood_rolling": {}, "generate_until": {"generation_kwargs": stops}}
    answers = []
    for name, model in (("tidar", guesser), ("stock", guesser.to_backbone())):
        model.save_pretrained(tmp_path / name)
        make_tokenizer().save_pretrained(tmp_path / name)
        tasks = [common | {"task": kind, "output_type": kind} | own for kind, own in kinds.items()]
        manager = lm_eval.tasks.TaskManager(include_defaults=False)
        options = {"tasks": tasks, "task_manager": manager, "device": "cpu", "batch_size": 2, "bootstrap_iters": 0}
        samples = lm_eval.simple_evaluate("hf", {"pretrained": str(tmp_path / name)}, **options)["samples"]
        answers.append({kind: [sample["filtered_resps"][0] for sample in samples[kind]] for kind in kinds})
    found, expected = answers
    assert any(found["generate_until"]) and found["generate_until"] == expected["generate_until"]
    assert found["loglikelihood_rolling"] == pytest.approx(expected["loglikelihood_rolling"], rel=1e-4)
    assert all(
        ours == pytest.approx(theirs, abs=1e-4)
        for ours, theirs in zip(found["loglikelihood"], expected["loglikelihood"], strict=True)
    )
