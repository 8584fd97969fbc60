import json
import re
import shutil

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from actors.model.loading import ModelSource
from pipeline.inputs.model_source import identify
from pipeline.text import escaped
from tests.answers import greedy_answer
from tests.projects import snapshot, write_lines
from tests.tiny import END_OF_TURN, EOS, save_adapter_with_added_tokens, save_model, save_mxfp4

IDS = torch.arange(3, 40)[None]
QUESTION = {"role": "user", "content": "QUESTION"}


def assert_answers_alike(folder, model, atol=1e-3):
    exported = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(exported(IDS).logits, model(input_ids=IDS).logits, atol=atol, rtol=0)
    return exported


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "lora",
    [
        {},
        {"use_dora": True},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
def test_the_merged_model_answers_as_the_adapter_did(grpo, make_run, project, lora):
    run, model = make_run(**lora)
    assert grpo("export", run, "deep/out").stdout == f"{project / 'deep/out'}\n"
    exported = assert_answers_alike("deep/out", model)
    assert exported.config.tie_word_embeddings == (not {"target_modules", "modules_to_save"} & set(lora))
    assert exported.generation_config.eos_token_id == [EOS, END_OF_TURN]
    assert not exported.generation_config.do_sample
    assert not list(project.glob("deep/out/adapter*")) + list(project.glob(".partial*"))


def test_qlora_is_merged_into_the_dequantised_base(grpo, make_run, project):
    pytest.importorskip("bitsandbytes")
    run, model = make_run("trl.model_init_kwargs.quantization_config={load_in_4bit: true}")
    grpo("export", run, "out")
    assert "quantization_config" not in (project / "out/config.json").read_text()
    assert_answers_alike("out", model, atol=0.02)


def test_an_unfinished_full_run_needs_no_base_model(grpo, make_run, project, tiny_model):
    base = shutil.copytree(tiny_model, project / "base")
    run, model = make_run("lora=null", "model=./base", finished=False)
    shutil.rmtree(base)
    (project / "out").mkdir()
    grpo("export", run, "out")
    assert_answers_alike("out", model)
    assert not (project / "out/optimizer.pt").exists()


def test_a_project_that_moved_finds_its_base_model(grpo, make_run, project, tiny_model):
    shutil.copytree(tiny_model, project / "old/base")
    _, model = make_run("model=./old/base", "output_dir=old/runs/one")
    (project / "old").rename(project / "new")
    grpo("export", "new/runs/one/model", "out")
    assert_answers_alike("out", model)

    (project / "new/base").rename(project / "elsewhere")
    assert "model=FOLDER" in grpo("export", "new/runs/one", "lost/out", code=2).stderr
    assert not list(project.glob("*lost*")) + list(project.glob(".partial*"))
    grpo("export", "new/runs/one", "found", "model=./elsewhere", "--dtype", "bfloat16")
    assert json.loads((project / "found/config.json").read_text())["dtype"] == "bfloat16"


def test_a_replaced_base_model_is_refused(grpo, make_run, project, tiny_model):
    base = shutil.copytree(tiny_model, project / "base")
    run, _ = make_run("model=./base")
    saved = yaml.safe_load((run / "config.yaml").read_text())
    saved["run"]["model_identity"] = identify(ModelSource(str(base)))
    (run / "config.yaml").write_text(json.dumps(saved))
    save_model(base, initializer_range=0.11)
    for command in (["export", run, "out"], ["chat", run]):
        assert "does not hold the base model" in grpo(*command, code=2).stderr
    grpo("export", run, "out", f"model={tiny_model}")


def test_the_export_keeps_mxfp4_experts_and_the_files_that_the_base_came_with(grpo, make_run, project):
    base = save_mxfp4(project / "base")
    shipped = {"LICENSE": "Terms.", "processor_config.json": '{"auto_map": {"AutoProcessor": "own.Processor"}}'}
    shipped |= {"preprocessor_config.json": "{}", "own.py": "class Processor: ..."}
    for name, text in (shipped | {"notes.txt": "Private."}).items():
        (base / name).write_text(text)
    run, model = make_run("model=./base", target_modules=["q_proj"])
    grpo("export", run, "out")
    assert_answers_alike("out", model)
    assert {name: (project / "out" / name).read_text() for name in shipped} == shipped
    assert not (project / "out/notes.txt").exists()


def test_the_export_has_an_adapters_added_tokens(grpo, make_run, tiny_model):
    run, _ = make_run(finished=False)
    model = save_adapter_with_added_tokens(run / "checkpoints/checkpoint-4", tiny_model)
    grpo("export", run, "out")
    assert_answers_alike("out", model)


def test_the_card_runs_as_written_and_gives_nothing_away(grpo, make_run, project, tiny_model, capsys):
    system = "Be brief.\n```\n<script>"
    judge = "{fn: judge, name: 'a|<b>', args: {model: m, rubric: r, base_url: 'http://localhost:9/secret'}}"
    stages = "stages=[{steps: 2, rewards: [{fn: length, args: {max_tokens: 4}}]}, {}]"
    run, model = make_run(f"data.system_prompt={json.dumps(system)}", f"rewards.1={judge}", stages)
    grpo("export", run, "out")
    card = (project / "out/README.md").read_text()
    for file in (project / "out").iterdir():
        assert not [word for word in (project, tiny_model, "secret") if str(word).encode() in file.read_bytes()]
    assert "base_model" not in yaml.safe_load(card.split("---")[1])
    assert f"````text\n{system}\n````" in card
    assert "| a\\|\\<b\\> | judge | 1 |" in card
    assert "Stage 1 ran for 2 steps" in card

    capsys.readouterr()
    exec(re.search(r"````python\n(.*?)\n````", card, re.DOTALL)[1].replace("FOLDER", "out"), {})
    assert capsys.readouterr().out == greedy_answer(model, [{"role": "system", "content": system}, QUESTION]) + "\n"


def test_bad_places_are_refused_and_left_as_they_were(grpo, make_run, project):
    run, _ = make_run()
    before = snapshot(project)
    for target in (project, "train.jsonl", run / "model"):
        assert "nothing is overwritten" in grpo("export", run, target, code=2).stderr
    assert "cannot" in grpo("export", run, "train.jsonl/out", code=2).stderr
    assert "looks like a key" in grpo("export", run, "model=x", code=2).stderr
    for command in (["export", project, "out"], ["chat", "nowhere"], ["eval", "config.yaml"], ["report", "nowhere"]):
        assert "is no run folder" in grpo(*command, code=2).stderr
    assert snapshot(project) == before
    for name in ("model", "checkpoints"):
        shutil.rmtree(run / name)
    assert "no checkpoint yet" in grpo("export", run, "out", code=2).stderr


def test_chat_prompts_as_training_did_and_remembers_when_asked(grpo, make_run):
    shots = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "1"}]
    run, model = make_run("data.system_prompt=Be brief.", f"data.few_shot={json.dumps(shots)}")
    opening, asked = [{"role": "system", "content": "Be brief."}, *shots], [QUESTION]
    alone = greedy_answer(model, opening + asked)
    later = greedy_answer(model, [*opening, *asked, {"role": "assistant", "content": alone}, *asked])
    assert alone != later
    assert grpo("chat", run, stdin="QUESTION\r\n\nQUESTION").stdout == escaped(f"{alone}\n{alone}\n")
    lines = "QUESTION\nQUESTION\n/new\nQUESTION\n/exit\nQUESTION\n"
    assert grpo("chat", run, "--history", stdin=lines).stdout == escaped(f"{alone}\n{later}\n{alone}\n")
    assert "exceed the model's context" in grpo("chat", run, stdin="? " * 400, code=2).stderr


def test_chat_takes_the_system_message_that_the_rows_brought(grpo, make_run):
    run, model = make_run()
    system = {"role": "system", "content": "Be brief."}
    (run / "completions").mkdir()
    records = [{"prompt": [system, {"role": "user", "content": text}]} for text in "ab"]
    write_lines(run / "completions/train-000004.jsonl", records)
    assert grpo("chat", run, stdin="QUESTION").stdout == escaped(greedy_answer(model, [system, QUESTION])) + "\n"


def test_chat_spells_out_control_characters(grpo, make_run):
    run, _ = make_run()
    said = grpo("chat", run, "--temperature", "100", "--max-tokens", "150", stdin="a\nb\n").stdout
    assert "\\x" in said
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", said)


@pytest.mark.vllm
@pytest.mark.long
def test_vllm_loads_the_export_and_answers_as_the_adapter_did(grpo, make_run, project, monkeypatch):
    run, model = make_run()
    grpo("export", run, "out")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    from vllm import LLM, SamplingParams

    llm = LLM(str(project / "out"), dtype="float32", enforce_eager=True, max_model_len=128)
    try:
        (output,) = llm.chat([QUESTION], SamplingParams(temperature=0, max_tokens=8))
    finally:
        llm.llm_engine.engine_core.shutdown()
    answer = llm.get_tokenizer().decode(list(output.outputs[0].token_ids), skip_special_tokens=True)
    assert answer == greedy_answer(model, [QUESTION])


def test_chat_and_the_export_stop_where_training_did(grpo, make_run, project, capsys):
    run, model = make_run("trl.max_completion_length=40")
    whole = greedy_answer(model, [QUESTION], 40)
    stop = re.search("[a-zA-Z0-9]", whole)[0]
    saved = yaml.safe_load((run / "config.yaml").read_text())
    saved["trl"]["generation_kwargs"] = {"stop": [stop], "stop_token_ids": [7]}
    (run / "config.yaml").write_text(yaml.safe_dump(saved))
    expected = next(text for length in range(40) if stop in (text := greedy_answer(model, [QUESTION], length)))
    assert expected != whole

    answered = grpo("chat", run, stdin="QUESTION\n")
    assert (answered.stdout, "cut off" in answered.stderr) == (f"{escaped(expected)}\n", False)
    grpo("export", run, "FOLDER")
    assert 7 in json.loads((project / "FOLDER/generation_config.json").read_text())["eos_token_id"]
    capsys.readouterr()
    exec(re.search("```+python\n(.*?)```", (project / "FOLDER/README.md").read_text(), re.DOTALL)[1], {})
    assert capsys.readouterr().out == f"{expected}\n"
