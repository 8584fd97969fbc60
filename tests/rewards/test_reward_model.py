import json
import math
import shutil

import pytest
import torch
from datasets import Dataset
from tokenizers import processors
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from rewards import reward_model
from rewards._failure import Failed, Unavailable
from tests.tiny import BOS, EOS, VOCABULARY, make_model, make_tokenizer

CONTEXT = 64
PROMPTS = ["what is one plus one", "sum of two", "nine"]
COMPLETIONS = [" two", " is the answer four five six</s>", ""]
CHATS = (
    [[{"role": "user", "content": text}] for text in PROMPTS],
    [[{"role": "assistant", "content": text}] for text in COMPLETIONS],
)


def save_classifier(folder, seed=0, labels=("reward",), **tokenizer_changes):
    config = make_model(max_position_embeddings=CONTEXT).config
    config.id2label = dict(enumerate(labels))
    torch.manual_seed(seed)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer = make_tokenizer()
    for name, value in tokenizer_changes.items():
        setattr(tokenizer, name, value)
    tokenizer.save_pretrained(folder)
    return str(folder)


def plain_logits(folder, text, special_tokens=False, keep=slice(None)):
    ids = AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=special_tokens)["input_ids"][keep]
    with torch.no_grad():
        return AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor([ids])).logits[0]


def close(values):
    return pytest.approx([float(value) for value in values], abs=1e-4)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.mark.parametrize("pad_token", ["<|end|>", None])
def test_scores_equal_those_of_stock_trl(pad_token, tiny_model, tmp_path):
    folder = save_classifier(tmp_path / "model", pad_token=pad_token)

    def ours(**keywords):
        return reward_model(**keywords, model=folder)

    trainer = GRPOTrainer(
        str(tiny_model),
        reward_funcs=[folder, ours],
        args=GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none"),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
    )
    for prompts, completions in [(PROMPTS, COMPLETIONS), CHATS]:
        rows = [{"prompt": prompt, "other": 1} for prompt in prompts]
        stock, scores = trainer._calculate_rewards(rows, prompts, completions, [[0]] * 3).T.tolist()
        assert len(set(stock)) == 3
        assert scores == close(stock)


def test_a_score_does_not_depend_on_its_batch(classifier):
    alone = [reward_model([p], [c], model=classifier)[0] for p, c in zip(PROMPTS, COMPLETIONS, strict=True)]
    assert reward_model(PROMPTS, COMPLETIONS, model=classifier, batch_size=2) == close(alone)


def test_an_ensemble_is_the_mean_of_its_members(classifier, tmp_path):
    other = save_classifier(tmp_path, seed=1, labels=("bad", "good"))
    first, second = plain_logits(classifier, "one two"), plain_logits(other, "one two")
    options = {"model": [classifier, other], "label": [None, "good"]}
    assert reward_model(["one"], [" two"], **options) == close([(first[0] + second[1]) / 2])
    probability = (first.sigmoid()[0] + second.softmax(0)[1]) / 2
    assert reward_model(["one"], [" two"], sigmoid=True, **options) == close([probability])


def test_with_several_labels_it_does_not_guess(tmp_path):
    folder = save_classifier(tmp_path, labels=("bad", "good"))
    assert reward_model(["one"], [" two"], model=folder, label=1) == close(plain_logits(folder, "one two")[1:])
    for label in (None, "fine", 2):
        with pytest.raises(ValueError, match=r"args\.label.*'bad', 'good'"):
            reward_model(["one"], [" two"], model=folder, label=label)
        with pytest.raises(ValueError, match=r"args\.label"):
            reward_model.check([], model=folder, label=label)


def test_a_bare_tokenizer_gets_the_messages_as_paragraphs(tmp_path):
    folder = save_classifier(tmp_path, chat_template=None, pad_token=None, eos_token=None)
    expected = [plain_logits(folder, f"{p}\n\n{c}" if c else p)[0] for p, c in zip(PROMPTS, COMPLETIONS, strict=True)]
    assert reward_model(*CHATS, model=folder) == close(expected)


def test_an_encoder_keeps_its_special_tokens_and_its_real_context(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "roberta", vocab_size=VOCABULARY, max_position_embeddings=20, num_labels=1, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    tokenizer = make_tokenizer()
    tokenizer.cls_token = "<s>"
    tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(("</s>", EOS), ("<s>", BOS))
    tokenizer.save_pretrained(tmp_path)
    folder = str(tmp_path)
    assert reward_model(["one"], [" two"], model=folder) == close(plain_logits(folder, "one two", True))
    as_trl = reward_model(["one"], [" two"], model=folder, add_special_tokens=False)
    assert as_trl == close(plain_logits(folder, "one two"))
    cut = reward_model(["one"], [" two" * 30], model=folder, too_long="keep_end")
    assert cut == close(plain_logits(folder, " two" * 16, True))


def test_text_beyond_the_context_fails_alone(classifier):
    fits, too_long = reward_model(["", ""], [" two" * CONTEXT, " two" * (CONTEXT + 1)], model=classifier)
    assert math.isfinite(fits)
    assert isinstance(too_long, Failed)
    assert "65 tokens" in too_long.cause
    assert "too_long" in too_long.cause


@pytest.mark.parametrize(("rule", "keep"), [("keep_start", slice(3)), ("keep_end", slice(-3, None))])
def test_text_is_cut_only_as_asked(rule, keep, classifier):
    scores = reward_model(["one two three"], [" four five"], model=classifier, too_long=rule, max_tokens=3)
    assert scores == close(plain_logits(classifier, "one two three four five", keep=keep))


def test_odd_text_raises_nothing(classifier):
    empty, surrogate = reward_model(["", "one"], ["", "\ud800"], model=classifier)
    assert isinstance(empty, Failed)
    assert math.isfinite(surrogate)


def test_dtype_is_honoured(classifier):
    exact, rounded = (reward_model(PROMPTS, COMPLETIONS, model=classifier, dtype=d) for d in ("float32", "bfloat16"))
    assert rounded == torch.tensor(rounded).bfloat16().tolist() != exact
    assert rounded == pytest.approx(exact, abs=0.2)


def test_a_model_is_loaded_once_by_warm_up(tmp_path):
    folder = save_classifier(tmp_path / "model")
    expected = plain_logits(folder, "one two")
    reward_model.warm_up(model=folder)
    shutil.rmtree(folder)
    assert reward_model(["one"], [" two"], model=folder) == close(expected)


def test_a_language_model_is_refused(tiny_model):
    with pytest.raises(ValueError, match="LlamaForCausalLM, not a sequence classifier"):
        reward_model.check([], model=str(tiny_model))


def test_a_head_that_would_be_random_is_refused_whatever_the_config_claims(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "reward"}}
    (folder / "config.json").write_text(json.dumps(config))
    reward_model.check([], model=str(folder))  # reads no weights
    with pytest.raises(Unavailable, match=r"score\.weight.*random"):
        reward_model(["one"], [" two"], model=str(folder))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"model": "/no/such/folder"}, "cannot read the reward model"),
        ({"model": []}, r"args\.model"),
        ({"label": [0, 0]}, "1 models and 2 labels"),
        ({"device": "gpu"}, r"args\.device"),
        ({"batch_size": 0}, "at least 1"),
        ({"too_long": "cut"}, "keep_end"),
    ],
)
def test_bad_options_are_refused_before_a_run(args, message, classifier):
    with pytest.raises(ValueError, match=message):
        reward_model.check([], **{"model": classifier} | args)
