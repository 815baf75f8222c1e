"""The model examples, run as a user would, give the logits that transformers' PyTorch models do.

Random weights need only the `models` extra, transformers and PyTorch. The trained ones are tested if
PYSHMEM_TEST_MODELS is 1, which downloads them, or a folder that holds `resnet18` or `distilgpt2`.
"""

import copy
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, missing, run, run_job, snippets

device = snippets.device

TRAINED = os.environ.get("PYSHMEM_TEST_MODELS")
PATH = os.pathsep.join([str(ROOT), *sys.path])
EXAMPLES = ROOT / "examples" / "models"
HUB_NAMES = {"resnet18": "timm/resnet18.a1_in1k", "distilgpt2": "distilbert/distilgpt2"}
TEXT = (
    "It is a truth universally acknowledged , that a single man in possession of a good fortune , must be in"
)
# From the names of transformers' ResNet to those of timm's.
RENAMES = [
    (r"resnet\.embedder\.embedder\.convolution", "conv1"),
    (r"resnet\.embedder\.embedder\.normalization", "bn1"),
    (r"resnet\.encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda match: f"conv{int(match[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda match: f"bn{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    (r"classifier\.1", "fc"),
]


@pytest.fixture(scope="module")
def torch():
    if absent := [name for name in ("torch", "transformers", "safetensors", "PIL") if not find_spec(name)]:
        (missing if TRAINED else pytest.skip)(f"not installed: {', '.join(absent)}")
    import torch

    torch.set_num_threads(1)  # With several, its first forward pass has differed from later ones by 1e-4.
    with torch.no_grad():
        yield torch


@pytest.fixture(scope="module", params=["random", "trained"])
def trained(request):
    if request.param == "trained" and not TRAINED:
        pytest.skip("PYSHMEM_TEST_MODELS is not set")
    return request.param == "trained"


def trained_folder(name):
    """The folder of weights, and the arguments with which the example finds it."""
    if TRAINED == "1":
        from huggingface_hub import snapshot_download

        files = ["config.json", "tokenizer.json", "model.safetensors"]
        return Path(snapshot_download(HUB_NAMES[name], allow_patterns=files)), []
    if not (folder := Path(TRAINED, name).absolute()).is_dir():
        missing(f"there is no {folder}")
    return folder, ["--weights", folder]


def randomise(torch, model):
    """Fresh models have biases of 0 and gains of 1, which would hide their being left out."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor += torch.rand_like(tensor) if "running_var" in name else 0.1 * torch.randn_like(tensor)


def timm_name(name):
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


@pytest.fixture(scope="module")
def resnet_model(torch, trained, tmp_path_factory):
    """The model, and the arguments with which an example finds its weights."""
    from safetensors.torch import load_file, save_file
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    sizes = [64, 128, 256, 512] if trained else [8, 16, 24, 32]
    shape = {"embedding_size": sizes[0], "hidden_sizes": sizes, "depths": [2] * 4, "num_labels": 1000}
    model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **shape)).eval()
    scratch = tmp_path_factory.mktemp("resnet18")
    if trained:
        folder, arguments = trained_folder("resnet18")
        weights = load_file(folder / "model.safetensors")
        model.load_state_dict({name: weights[timm_name(name)] for name in model.state_dict()})
    else:
        randomise(torch, model)
        save_file(
            {timm_name(name): t for name, t in model.state_dict().items()}, scratch / "model.safetensors"
        )
        arguments = ["--weights", scratch]
    return model, arguments


def normalised(torch, pixels):
    x = (torch.tensor(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    return x.permute(0, 3, 1, 2)


@pytest.fixture(scope="module")
def resnet(torch, trained, resnet_model, tmp_path_factory):
    """The example's arguments, and the logits to expect."""
    from PIL import Image
    from skimage import data

    # The random picture ends as 2 rows, for 3 PEs.
    pixels = data.chelsea() if trained else np.random.default_rng(0).integers(0, 256, (61, 45, 3), np.uint8)
    Image.fromarray(pixels).save(path := tmp_path_factory.mktemp("photograph") / "photograph.png")
    model, arguments = resnet_model
    return [*arguments, path], model(normalised(torch, pixels[None])).logits[0].numpy()


@pytest.fixture(scope="module")
def gpt2(torch, trained, tmp_path_factory):
    """The example's arguments, and the logits to expect for a text."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel

    if trained:
        folder, arguments = trained_folder("distilgpt2")
    else:
        folder = tmp_path_factory.mktemp("gpt2")
        arguments = ["--weights", folder]
        words = {word: index for index, word in enumerate(sorted(set(TEXT.split())))}
        tokenizer = Tokenizer(models.WordLevel(words, unk_token=","))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(folder / "tokenizer.json"))
        torch.manual_seed(0)
        shape = {"vocab_size": len(words), "n_positions": 400, "n_embd": 128, "n_head": 2, "n_layer": 2}
        model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **shape))
        randomise(torch, model)
        model.save_pretrained(folder)
    model = GPT2LMHeadModel.from_pretrained(folder).eval()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return arguments, lambda text: model(torch.tensor([tokenizer.encode(text).ids])).logits[0].numpy()


def check(example, n, device, arguments, expected, tmp_path):
    """Returns what the example printed."""
    script, saved = EXAMPLES / f"{example}.py", tmp_path / "logits.npy"
    job = run_job(n, script, "--device", device, "--save", saved, *arguments, limit=300, PYTHONPATH=PATH)
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.startswith(f"{n} PEs on {device}:")
    np.testing.assert_allclose(np.load(saved), expected, rtol=0, atol=2e-5 * abs(expected).max(), strict=True)
    last = np.atleast_2d(expected)[-1]
    best = float(re.search(r"([\d.]+)%", job.stdout)[1])
    assert best == pytest.approx(100 / np.exp(last - last.max()).sum(), abs=0.1)
    return job.stdout


@pytest.mark.parametrize("n", [1, 3])
def test_resnet18(resnet, trained, n, device, tmp_path):
    printed = check("resnet18", n, device, *resnet, tmp_path)
    if trained and find_spec("timm"):
        assert " cat" in printed.splitlines()[1]


@pytest.mark.parametrize(
    ("n", "text"), [(1, f"{TEXT} " * 14), (3, f"{TEXT} " * 14), (3, "It is")], ids=["1", "3", "3-two-tokens"]
)
def test_distilgpt2(gpt2, n, text, device, tmp_path):
    arguments, logits = gpt2
    check("distilgpt2", n, device, [*arguments, text], logits(text), tmp_path)


def test_an_empty_folder_is_refused(torch, tmp_path):
    job = run_job(2, EXAMPLES / "resnet18.py", "--weights", tmp_path, PYTHONPATH=PATH)
    assert job.returncode != 0 and f"{tmp_path} lacks model.safetensors" in job.stderr


def test_finetuning_gives_the_losses_of_one_process(gpt2, trained, torch, device, tmp_path):
    """The trained model runs under DDP on a split sequence, and the random one under FSDP2."""
    from transformers import GPT2LMHeadModel, PreTrainedTokenizerFast

    folder = trained_folder("distilgpt2")[0] if trained else gpt2[0][1]
    (text := tmp_path / "text.txt").write_text(TEXT)
    tokens = torch.tensor(PreTrainedTokenizerFast.from_pretrained(folder).encode(TEXT))
    model, expected = GPT2LMHeadModel.from_pretrained(folder), []
    optimizer, sampler = torch.optim.AdamW(model.parameters(), lr=1e-4), torch.Generator().manual_seed(0)
    for _ in range(3):
        starts = torch.randint(len(tokens) - 15, (4,), generator=sampler)
        batch = torch.stack([tokens[start : start + 16] for start in starts])
        with torch.enable_grad():
            (loss := model(batch, labels=batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert expected[-1] < expected[0]

    options = [
        text,
        "--weights",
        folder,
        "--batch=4",
        "--tokens=16",
        "--split-sequence" if trained else "--fsdp",
    ]
    assert losses("finetune_gpt2", device, *options) == pytest.approx(expected, abs=2e-3)


def test_finetuning_on_split_rows_gives_the_losses_of_one_process(resnet_model, torch, device, tmp_path):
    from PIL import Image
    from skimage import data

    model, arguments = copy.deepcopy(resnet_model[0]).train(), resnet_model[1]
    photographs = [photograph()[100:197, 200:297] for photograph in (data.chelsea, data.coffee)]
    paths = [tmp_path / f"{index}.png" for index in range(2)]
    for path, pixels in zip(paths, photographs, strict=True):
        Image.fromarray(pixels).save(path)
    images, expected = normalised(torch, np.stack(photographs)), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        with torch.enable_grad():
            (loss := model(images, labels=torch.arange(2)).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert expected[-1] < expected[0]
    tolerance = 2e-3 if device == "cpu" else 5e-2  # On a GPU, PyTorch convolves in TF32.
    assert losses("finetune_resnet18", device, *arguments, "--size=97", *paths) == pytest.approx(
        expected, abs=tolerance
    )


def losses(example, device, *options):
    """Of three steps on two ranks."""
    from tests.jobs.test_torchrun import torchrun

    job = run(
        [*torchrun(2), EXAMPLES / f"{example}.py", "--device", device, "--steps=3", *options],
        300,
        PYTHONPATH=PATH,
    )
    assert job.returncode == 0, job.stdout + job.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", job.stdout)]
