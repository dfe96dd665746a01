import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

import loader
from loader.cli.commands import app
from tests.support.cases import CASES
from tests.support.editing import edit
from tests.support.oracle import FIXTURES, ROOT, SECOND, SECOND_TYPE, assert_same, export, python

CUDA = FIXTURES / "format-1" / "cuda-transformer"
PT2 = FIXTURES / "pt2" / "torch-2.11.pt2"


def cli(*args, code=0):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in args else result.output


def test_inspect():
    text = cli("inspect", CUDA, "--graph")
    assert all(part in text for part in ("ids", "output['logits']", "cuda:0", "2,384", "aten.arange.default"))
    program = cli("inspect", PT2, "--json")["programs"]["model"]
    assert [leaf["name"] for leaf in program["inputs"]] == ["x", "extra['bias']", "scale"]
    assert program["ranges"][program["inputs"][0]["shape"][0]][1] == 32
    assert program["parameters"] == 24


def test_inspect_and_verify_never_import_torch():
    code = """
import sys
from loader.cli.commands import app
for source in sys.argv[1:]:
    for command in ("inspect", "verify"):
        app([command, source], standalone_mode=False)
print("torch" in sys.modules)
"""
    assert python(code, CUDA, PT2, FIXTURES / "pt2" / "torch-2.7.pt2").endswith("False")


def test_a_dry_run_lists_rewrites_and_obstacles_without_weights(saved):
    relocation = cli("inspect", CUDA, "--device", "cuda:0=cpu", "--json")["relocation"]
    assert relocation["devices"] == {"cuda:0": "cpu"} and not relocation["obstacles"]
    assert {"rule": "device-literals", "op": "aten.arange.default", "count": 1} in relocation["rewrites"]
    path = saved(export(lambda s, x: x * s.buffer, torch.ones(1), buffer=torch.ones(1).double()))
    next(path.glob("weights-*")).unlink()
    assert "mps has no float64" in cli("inspect", path, "--device", "mps", code=1)


def test_run_with_examples_and_with_files(tmp_path):
    expected = safetensors.torch.load_file(CUDA.parent / "expected" / "cuda-transformer.safetensors")["0"]
    (output,) = cli("run", CUDA, "--device", "cpu", "--json")["outputs"]
    assert (output["shape"], output["device"]) == ([2, 6, 32], "cpu")
    assert output["values"] == pytest.approx(expected.flatten()[:6].tolist(), abs=1e-4)
    files = ["--inputs", tmp_path / "in.safetensors", "--output", tmp_path / "out.safetensors"]
    safetensors.torch.save_file(
        {"ids": loader.load(CUDA, "cpu").example_inputs[0][0][:, :4].clone()}, files[1]
    )
    assert f"float32[2, 4, 32] on {SECOND}" in cli("run", CUDA, "-d", SECOND_TYPE, *files)
    assert_same(safetensors.torch.load_file(files[3])["output['logits']"], expected[:, :4])
    assert "x is missing" in cli("run", PT2, "-d", "cpu", *files, code=1)


@pytest.mark.parametrize("name", ["containers", "scalars", "literals", "no-inputs"])
def test_run_prints_any_output(name, saved):
    path = saved(CASES[name]().export())
    names = [leaf["name"] for leaf in cli("inspect", path, "--json")["programs"]["model"]["outputs"]]
    assert [output["name"] for output in cli("run", path, "--json")["outputs"]] == names
    assert all(name in cli("run", path) for name in names)


def test_convert_through_every_form(tmp_path):
    steps = [PT2, tmp_path / "a.zip", tmp_path / "b", tmp_path / "c", tmp_path / "d.pt2"]
    options = [[], ["--device", "cuda:0=cuda:3"], ["--max-shard-size", "16B"], ["--device", "cpu"]]
    for source, target, option in zip(steps, steps[1:], options, strict=False):
        cli("convert", source, target, *option)
        assert "OK" in cli("verify", target)
    assert loader.inspect(steps[3]).programs["model"].devices == ["cuda:3"]
    assert len(list(steps[3].iterdir())) > len(list(steps[2].iterdir()))
    program = torch.export.load(steps[4], extra_files=(extras := {"note.txt": ""}))
    args, kwargs = program.example_inputs
    assert_same(program.module()(*args, **kwargs), loader.load_module(PT2, "cpu")(*args, **kwargs))
    assert extras == {"note.txt": "hello"}
    assert "exists" in cli("convert", PT2, steps[4], "--device", "cpu", code=1)
    assert " or --device auto." in cli("convert", PT2, tmp_path / "e.pt2", "-d", "cuda:99", code=1)


def test_convert_refuses_what_a_pt2_would_silently_change(tmp_path):
    assert "conjugated" in cli(
        "convert", FIXTURES / "format-1" / "rare-records.zip", tmp_path / "a.pt2", code=1
    )


def test_exit_codes(tmp_path):
    assert cli("verify", tmp_path / "absent", "--json", code=1)["error"] == "NotFoundError"
    assert "not a device" in cli("run", CUDA, "--device", "cdua", code=2)
    assert "pairs" in cli("run", CUDA, "--device", "cpu", "--device", "meta", code=2)
    assert "Missing argument" in cli("convert", CUDA, code=2)


@pytest.mark.parametrize("command", [[], ["inspect"], ["verify"], ["convert"], ["run"], ["push"]])
def test_help(command):
    assert "Usage" in cli(*command, "--help")


def test_names_cannot_inject_markup_or_escapes(small, saved):
    name = "[bold red]x[/]\x1b[2J\x9b\u202e"
    path = saved({name: small}, metadata={name: name}, extra_files={name: ""})
    edit(path, lambda data: json.dumps(data).replace('"args_0"]]', f"{json.dumps(name)}]]").encode())
    for text in (cli("inspect", path, "--graph"), cli("run", path, "--name", "other", code=2)):
        assert "[bold red]x[/]" in text and not set(text) & set("\x1b\x9b\u202e")


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_progress_bar_on_a_terminal_and_none_in_a_pipe():
    command = [sys.executable, "-m", "loader", "verify", CUDA]
    assert subprocess.run(command, capture_output=True, cwd=ROOT, check=True).stderr == b""
    ours, theirs = os.openpty()
    subprocess.run(
        command,
        stdout=subprocess.DEVNULL,
        stderr=theirs,
        cwd=ROOT,
        check=True,
        env=os.environ | {"TERM": "xterm"},
    )
    assert b"Reading" in os.read(ours, 10_000)


@pytest.mark.parametrize(
    ("option", "source", "output"),
    [
        ("--inputs", "in.safetensors", "in.safetensors"),
        ("--weights", "checkpoint/a.safetensors", "checkpoint/../checkpoint/a.safetensors"),
        ("--weights", "checkpoint", "checkpoint/a.safetensors"),
        ("--weights", "checkpoint/model.safetensors.index.json", "checkpoint/a.safetensors"),
        ("--weights", "checkpoint/a.safetensors", "to-checkpoint.safetensors"),
        ("--inputs", "in.safetensors", "to-shard.safetensors"),
        ("--inputs", "in.safetensors", "to-graph.safetensors"),
    ],
)
def test_an_output_replaces_nothing_that_is_read_or_an_artifacts(
    option, source, output, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    loader.save(export(lambda s, x: x * s.buffer, torch.ones(2), buffer=torch.ones(2)), "model")
    shutil.copytree("model", "other")
    os.mkdir("checkpoint")
    safetensors.torch.save_file({"args_0": torch.ones(2)}, "in.safetensors")
    safetensors.torch.save_file({"buffer": torch.ones(2)}, "checkpoint/a.safetensors")
    (tmp_path / "checkpoint/model.safetensors.index.json").write_text(
        '{"weight_map": {"buffer": "a.safetensors"}}'
    )
    os.symlink("checkpoint/a.safetensors", "to-checkpoint.safetensors")
    os.symlink(next(tmp_path.glob("other/weights-*")), "to-shard.safetensors")
    os.symlink("other/graph.zip", "to-graph.safetensors")
    before = (tmp_path / output).read_bytes()
    assert "--output" in cli("run", "model", option, source, "--output", output, code=2)
    assert (tmp_path / output).read_bytes() == before
    for _ in range(2):
        cli("run", "model", option, source, "--output", "model/out.safetensors")


def test_numpy_inputs(saved, tmp_path):
    x, y = np.arange(6, dtype=np.float32).reshape(2, 3), np.float32([1, 2, 4])
    one = saved(export(lambda s, x, k: x.view(-1) * k, torch.ones(2, 3), 2))
    two = saved(export(lambda s, x, y: x - y, torch.ones(2, 3), torch.ones(3)))
    np.save(tmp_path / "plain.npy", x)
    np.save(tmp_path / "foreign.npy", np.asfortranarray(x.astype(">f4")))
    np.savez(tmp_path / "ordered.npz", x, y)
    np.savez_compressed(tmp_path / "named.npz", args_1=y, args_0=x)
    for model, pattern, expected in ((one, "*.npy", x * 2), (two, "*.npz", x - y)):
        for file in tmp_path.glob(pattern):
            (output,) = cli("run", model, "--inputs", file, "--json")["outputs"]
            assert output["values"] == expected.flatten().tolist()
    assert "args_1 is missing" in cli("run", two, "--inputs", tmp_path / "plain.npy", code=1)
    np.save(tmp_path / "bad-objects.npy", np.array([{}]))
    np.save(tmp_path / "bad-text.npy", np.array(["a"]))
    (tmp_path / "bad-cut.npz").write_bytes((tmp_path / "named.npz").read_bytes()[:-30])
    (tmp_path / "bad-empty.npy").touch()
    for file in tmp_path.glob("bad-*"):
        assert "arrays of numbers" in cli("run", one, "--inputs", file, code=1)


def test_convert_leaves_examples_out_and_inspect_says_so(tmp_path):
    cli("convert", CUDA, tmp_path / "bare", "--no-examples")
    assert "values stored" in cli("inspect", CUDA) and "no values" in cli("inspect", tmp_path / "bare")
    assert cli("run", tmp_path / "bare", "-d", "cpu", "--json")["outputs"][0]["shape"] == [2, 6, 32]


def test_run_is_strict_about_weights_unless_told(saved, tmp_path):
    path = saved(export(lambda s, x: x * s.buffer, torch.ones(1), buffer=torch.ones(1)))
    safetensors.torch.save_file(
        {"buffer": torch.tensor([3.0]), "more": torch.ones(1)}, tmp_path / "w.safetensors"
    )
    command = "run", path, "--weights", tmp_path / "w.safetensors"
    assert "--no-strict" in cli(*command, code=1)
    assert cli(*command, "--no-strict", "--json")["outputs"][0]["values"] == [3]


@pytest.mark.parametrize("option", [["--dtype", "float16"], ["--device-map", "cpu"]])
def test_a_dry_run_calls_no_operator_that_needs_trust(option, small, saved, capfd):
    path = saved(small)
    node = ["forged", "aten._print.default", [["text", "it was called"]], -1]
    edit(path, lambda data: data["programs"]["model"]["graph"][0].append(node))
    assert cli("inspect", path, *option, "--json", code=1)["error"] == "UntrustedError"
    assert "it was called" not in capfd.readouterr().out
    assert "aten._print.default" in cli("inspect", path, "--device", "cpu")


def test_run_in_another_dtype_converts_floating_inputs(saved, tmp_path):
    path = saved(export(lambda s, x, i: x[i] * 2, torch.ones(3), torch.tensor([0, 1])))
    np.savez(tmp_path / "in.npz", np.float32([1, 2, 3]), np.int64([2, 0]))
    (output,) = cli("run", path, "--dtype", "bfloat16", "--inputs", tmp_path / "in.npz", "--json")["outputs"]
    assert (output["dtype"], output["values"]) == ("bfloat16", [6, 2])


def test_ordinary_ways_to_write_the_options(tmp_path):
    assert cli("inspect", CUDA, "--device", "1", "--json")["relocation"]["devices"]["cuda:0"].endswith(":1")
    assert "on meta" in cli("run", CUDA, "-d", "meta", "--output", tmp_path / "out.safetensors", code=2)
    assert "PYTHONPATH" in cli("run", CUDA, "--import", "no_such_module", code=2)
    assert cli("cache", "--json", "list") == cli("cache", "list", "--json")


def test_run_writes_a_float_in_full_and_names_a_fixed_input(saved, tmp_path):
    x = torch.ones(1, dtype=torch.float64)
    path = saved(export(lambda s, x, k: (x / k).item(), x, 3))
    cli("run", path, "--output", tmp_path / "out.safetensors")
    assert safetensors.torch.load_file(tmp_path / "out.safetensors")["output"].item() == 1 / 3
    np.savez(tmp_path / "in.npz", args_0=x.numpy(), args_1=3)
    assert "args_1 was fixed at export as 3" in cli("run", path, "--inputs", tmp_path / "in.npz", code=1)
