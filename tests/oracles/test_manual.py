"""The commands of the README and the tutorial run as they are written, and links lead somewhere."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT
from downloads import download

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SCRIPT = """torchrun --nproc_per_node 1 pretrain_gpt.py --tokenizer-type ByteTokenizer \\
  --mock-data --num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 8 \\
  --max-position-embeddings 8 --micro-batch-size 1 --train-iters 2 --lr 1e-3 --eval-iters 0
"""


def run_commands(page, executable, folder):
    """Leaves out the blocks that build the project. Returns what the others print."""
    download("HuggingFaceTB/SmolLM2-135M-Instruct", "*.json", "*.txt", "model.safetensors")
    blocks = [text for kind, text in FENCED.findall(page.read_text()) if kind == "sh"]
    script = "".join(block for block in blocks if not block.startswith("scripts/"))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        script = script.replace("8000", str(unused.getsockname()[1]))
    script = f"trap 'jobs -p | xargs -r kill 2>/dev/null || true' EXIT\n{script}"
    path = os.pathsep.join(map(str, [executable.parent, Path(sys.executable).parent]))
    environment = os.environ | {"PATH": path + os.pathsep + os.environ["PATH"]}
    result = subprocess.run(
        ["bash", "-e", "-c", script],
        cwd=folder,
        env=environment | {"HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_readme(executable, tmp_path):
    records = [dict(prompt=f"{n} + {n}?", completion=str(2 * n)) for n in range(2)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    shutil.copy(ROOT / "CHANGELOG.md", tmp_path / "book.txt")
    (tmp_path / "pretrain.sh").write_text(SCRIPT)
    run_commands(ROOT / "README.md", executable, tmp_path)
    assert (tmp_path / "tuned/config.json").exists() and any((tmp_path / "run").glob("iter_*"))


def test_the_tutorial(executable, tmp_path):
    printed = run_commands(ROOT / "docs/tutorial.md", executable, tmp_path)
    assert re.search(r'"content": ?"[^"]*Quill', printed), printed
    lines = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    losses = [line["loss"] for line in lines if "loss" in line]
    assert len(losses) == 300 and losses[0] == pytest.approx(5.5, abs=0.3) and losses[-1] < 3


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub("`[^`\n]*`", "", FENCED.sub("", page.read_text()))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_tutorial_and_the_guides_stay_short():
    pages = [ROOT / "docs/tutorial.md", *ROOT.glob("docs/guides/*.md")]
    assert len(pages) > 1 and sum(len(page.read_text().split()) for page in pages) < 12_000


def test_the_commands_of_all_pages_use_known_flags():
    def flags(text):
        return {flag.replace("_", "-") for flag in re.findall(r"(?<![\w-])--\w[\w-]*", text)}

    accepted, _ = (ROOT / "docs/reference/flags.md").read_text().split("\n## Refused\n")
    known = flags(accepted) | {"--version"}
    for page in PAGES:
        script = "".join(text for kind, text in FENCED.findall(page.read_text()) if kind == "sh")
        script = script.replace("\\\n", " ")
        commands = re.findall(r"(?<![\w/-])bevatron [^\n|]*", script)
        kept_in_variables = re.findall(r'\w=(?:"--[^"]*"|\(\s*--[^)]*\))', script)
        for command in commands + kept_in_variables:
            assert flags(command) <= known, f"{page}: {command}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[^)#]+)", (ROOT / "README.md").read_text()))
    assert {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")} <= listed
