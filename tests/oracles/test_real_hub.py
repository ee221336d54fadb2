"""A published model by its name, from an empty cache and again offline."""

import json
from pathlib import Path

import transformers
from downloads import download

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_published_model_answers(bevatron, tmp_path):
    download(NAME, "config.json")  # Skips where there is no hub.
    command = ["generate --temperature 0 --tokens 12 --json --load", NAME]
    command += ["--prompt", Path("What is the capital of France?")]
    cache = {"HF_HUB_CACHE": str(tmp_path)}
    online = bevatron(*command, variables=cache | {"HF_HUB_OFFLINE": "0"})
    assert "Paris" in json.loads(online.stdout)["text"]
    assert f"downloading {NAME}/model.safetensors" in online.stderr
    assert bevatron(*command, variables=cache).stdout == online.stdout
    offline = {"cache_dir": tmp_path, "local_files_only": True}
    assert transformers.AutoTokenizer.from_pretrained(NAME, **offline).chat_template
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, **offline)
    assert model.num_parameters() == 134_515_008
