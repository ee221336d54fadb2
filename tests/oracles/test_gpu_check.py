"""The bundle that checks a GPU machine, rehearsed from an unpacked copy."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PATIENT = "--patience 10 --minutes 30"


def unpack(program, build, folder):
    archive = folder / "bundle.tar.gz"
    variables = os.environ | {"BEVATRON": str(program), "BUILD_FOLDER": str(build)}
    subprocess.run([ROOT / "scripts" / "gpu-check", archive], env=variables, check=True)
    subprocess.run(["tar", "xf", archive], cwd=folder, check=True)
    return folder / "bevatron-gpu-check"


@pytest.fixture(scope="module")
def product(executable, tmp_path_factory):
    return unpack(executable, executable.parent, tmp_path_factory.mktemp("product"))


@pytest.fixture(scope="module")
def stand_ins(bevatron, executable, tmp_path_factory):
    if "cuda: not in this build" in bevatron("--version").stdout:
        pytest.skip("there is no CUDA toolkit, so the program over stand-ins is not built")
    program = executable.parent / "tests" / "backend" / "cuda" / "bevatron_on_stand_ins"
    return unpack(program, executable.parent, tmp_path_factory.mktemp("stand_ins"))


def with_wrapper(bundle, folder, script):
    """A copy whose program is `script`, in which `real` runs the packed one."""
    copy = shutil.copytree(bundle, folder / "copy", copy_function=os.link)
    program = copy / "bin" / "bevatron"
    program.unlink()
    program.write_text(f'#!/bin/bash\nreal() {{ "{bundle}/bin/bevatron" "$@"; }}\n{script}\n')
    program.chmod(0o755)
    return copy


class Rehearsal:
    def __init__(self, bundle, folder, flags, **variables):
        self.folder = folder
        self.process = subprocess.Popen(
            [bundle / "run", *PATIENT.split(), *flags.split()],
            cwd=folder,
            env=os.environ | {"PYTHON": sys.executable, "BEVATRON_STAND_IN_GPUS": "1"} | variables,
        )

    @property
    def report(self):
        return (self.folder / "gpu-report.md").read_text()

    def ends_with(self, status):
        assert self.process.wait() == status, self.report
        return self

    def checks(self, outcome):
        """The result of each check with that outcome."""
        return dict(re.findall(rf"^\| (\S+) \| {outcome} \| (.*) \| \d* \|$", self.report, re.M))

    def logs(self, check):
        files = sorted((self.folder / "gpu-report-logs" / check).glob("*.log"))
        return "".join(file.read_text() for file in files)


def test_the_rehearsal_over_stand_ins_passes(stand_ins, tmp_path):
    run = Rehearsal(stand_ins, tmp_path, "--rehearse").ends_with(0)
    assert {name.split("/")[0] for name in run.checks("not run")} == {"sanitizer", "profile"}
    passed = run.checks("passed")
    assert "0 failed, on cuda" in passed["selftest"]
    assert "NCCL" in passed["ranks/nccl/tensor"]
    assert re.search(r"Speed-up: [\d.]+x \([\d.]+ to [\d.]+\)", passed["speed/llama/run"])
    assert "device: cuda" in run.logs("speed/llama/run")


def test_a_speed_run_fails_when_attention_falls_back(stand_ins, tmp_path):
    flags = "--rehearse --only speed/gpt2/run"
    run = Rehearsal(stand_ins, tmp_path, flags, BEVATRON_STAND_IN_FAULT="cudnn_refuses").ends_with(
        1
    )
    result = run.checks("FAILED")["speed/gpt2/run"]
    assert "composed of separate products" in result
    assert "tokens/s" in result


def test_a_selftest_without_nccl_fails(stand_ins, tmp_path):
    script = '[[ $1 == selftest ]] && echo "9 passed, 0 failed" || real "$@"'
    bundle = with_wrapper(stand_ins, tmp_path, script)
    run = Rehearsal(bundle, tmp_path, "--rehearse --only selftest").ends_with(1)
    assert "NCCL" in run.checks("FAILED")["selftest"]


def test_parts_run_alone_on_the_cpu(product, tmp_path):
    flags = "--device cpu --only profile/gpt2 --only retro --skip retro/bf16"
    run = Rehearsal(product, tmp_path, flags).ends_with(0)
    assert list(run.checks("passed")) == ["machine", "retro/fp32", "retro/generate", "profile/gpt2"]
    assert re.search(r"^attention .*^whole step", run.report, re.M | re.S)


def test_a_device_that_computes_something_else_fails(product, tmp_path):
    script = """
        if [[ $1 == train && -n $BEVATRON_SIMULATED_DEVICE ]]; then
          set -- "$@" --attention-dropout 0.05
          [[ $* == *--load* || $* == *--recompute* ]] && set -- "$@" --clip-grad 0.01
        fi
        real "$@"
    """
    names = ["precision/bf16", "resume/bf16", "ranks/gloo/data", "dropout/attention", "recompute"]
    bundle = with_wrapper(product, tmp_path, script)
    run = Rehearsal(bundle, tmp_path, f"--device cpu --only {' '.join(names)}").ends_with(1)
    failed = run.checks("FAILED")
    assert list(failed) == names
    assert all(re.search("distance|to the bit|gradient norm", text) for text in failed.values())
    assert "gradient of layers.0.attention.query.weight" in run.report


HANGS = '[[ $1 == selftest ]] && echo "process $$ hangs" && exec sleep 1000; real "$@"'


def test_a_check_that_hangs_keeps_its_log(product, tmp_path):
    bundle = with_wrapper(product, tmp_path, HANGS)
    run = Rehearsal(bundle, tmp_path, "--device cpu --only selftest --patience 0.03").ends_with(1)
    assert "ran out of time" in run.checks("FAILED")["selftest"]
    assert "hangs" in run.logs("selftest")
    assert "hangs" in run.report


def test_a_stopped_run_leaves_its_report_and_no_process(product, tmp_path):
    bundle = with_wrapper(product, tmp_path, HANGS)
    run = Rehearsal(bundle, tmp_path, "--device cpu --only selftest text --jobs 1")
    while not (hanging := re.search(r"process (\d+) hangs", run.logs("selftest"))):
        assert run.process.poll() is None
        time.sleep(0.05)
    assert list(run.checks("passed")) == ["machine"]
    assert list(run.checks("running")) == ["selftest"]
    run.process.send_signal(signal.SIGTERM)
    assert list(run.ends_with(1).checks("waiting")) == ["text"]
    assert not Path("/proc", hanging[1]).exists()


def test_an_unknown_part_is_refused(product, tmp_path):
    command = [product / "run", "--only", "sped"]
    variables = os.environ | {"PYTHON": sys.executable}
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 2
    assert "no check is named sped; the parts are selftest, speed" in result.stderr
