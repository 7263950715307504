"""Token classifiers, and zero-shot labels by entailment, against transformers' pipelines."""

import pytest
import transformers

from gpuplan.errors import BadInput
from gpuplan.job.spec.task import Task
from tests.launcher.frontend.kinds.test_pooling import SST2
from tests.support.inline import run_inline

NER, NLI = "dslim/bert-base-NER", "cross-encoder/nli-MiniLM2-L6-H768"
TEXTS = [
    "Wolfgang Schäuble met Dr. Nkechi Okonjo-Iweala of the World Trade Organization in São Paulo.",
    "\N{GRINNING FACE}  Paris,\nLondon and [SEP] Zürich",
    "nothing here",
]


def test_entities_equal_the_pipelines_and_keep_their_offsets_in_a_long_cell():
    tag = transformers.pipeline("ner", NER, aggregation_strategy="first")
    long = "\n\n".join(f"On day {day} it rained all morning, and Angela Merkel flew to Lisbon." for day in range(60))
    ran = run_inline({"model": NER, "prompt": "{text}"}, [*TEXTS, long])
    for text, ours, theirs in zip(TEXTS, ran["entities"], tag(TEXTS), strict=False):
        assert ours == [
            {
                "text": text[one["start"] : one["end"]],
                "label": one["entity_group"],
                "start": one["start"],
                "end": one["end"],
                "prob": pytest.approx(one["score"], abs=1e-4),
            }
            for one in theirs
        ]
    assert [len(found) > 2 for found in ran["entities"]] == [True, True, False, True]
    assert all(long[one["start"] : one["end"]] == one["text"] for one in ran["entities"][3])
    assert " ".join(one["text"] for one in ran["entities"][3]) == " ".join(["Angela Merkel Lisbon"] * 60)
    with pytest.raises(BadInput, match="must be that alone"):
        run_inline({"model": NER, "prompt": "Find names: {text}"}, TEXTS)


@pytest.mark.exhaustive
def test_words_of_a_tokenizer_with_no_subword_mark_equal_the_pipelines(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NLI)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    config = transformers.RobertaConfig(id2label=dict(enumerate(["O", "B-X", "I-X", "Y"])), **sizes)
    transformers.set_seed(0)
    for part in (tokenizer, transformers.RobertaForTokenClassification(config)):
        part.save_pretrained(tmp_path)
    (ours,) = run_inline({"model": tmp_path, "prompt": "{text}"}, TEXTS[:1])["entities"]
    theirs = transformers.pipeline("ner", str(tmp_path), aggregation_strategy="first")(TEXTS[0])
    assert [(e["label"], e["start"], e["end"]) for e in ours] == [
        (e["entity_group"], e["start"], e["end"]) for e in theirs
    ]
    assert ours


def test_zero_shot_labels_equal_the_pipelines():
    texts, labels = (
        ["The striker scored twice.", "Rates rose again.", "The cat sat. " * 60],
        ["sport", "{money}", "pets"],
    )
    job = {
        "model": NLI,
        "prompt": "{text}",
        "labels": labels,
        "hypothesis": "It is about {label}.",
        "include": "probabilities",
    }
    ran = run_inline(job, texts)
    theirs = transformers.pipeline("zero-shot-classification", NLI)(
        texts, labels, hypothesis_template="It is about {}."
    )
    assert ran["label"] == [one["labels"][0] for one in theirs]
    assert ran["probabilities"] == [
        pytest.approx(dict(zip(o["labels"], o["scores"], strict=True)), abs=1e-4) for o in theirs
    ]
    assert ran.report["plan"]["workload"]["rows"] == 9


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model": SST2}, "needs an entailment model"),
        ({"labels": "a, b"}, "list 2 to"),
        ({"hypothesis": "It is so."}, "where the label goes"),
        ({"labels": None, "hypothesis": "{}"}, "the job has none"),
        ({"images": "text"}, "has no meaning for"),
    ],
)
def test_wrong_labels_are_refused(keys, words):
    with pytest.raises(BadInput, match=words):
        run_inline({"model": NLI, "prompt": "{text}", "labels": ["a", "b"]} | keys, ["text"])


def test_a_label_may_be_a_number():
    assert Task(labels=["politics", 2020]).labels == ("politics", "2020")
