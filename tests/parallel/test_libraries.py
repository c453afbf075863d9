"""Real models, and the libraries that train them."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gpucomm
from gpucomm.parallel.containers import tensors_in
from machine import gpus, on_gpus, run_python

transformers = pytest.importorskip("transformers")


def distilgpt2():
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", **no_dropout)


@pytest.mark.pretrained
@pytest.mark.parametrize("devices", [["cpu"] * 2, pytest.param(gpus(2), marks=on_gpus(2))], ids=str)
def test_hidden_states_and_cache_of_distilgpt2(devices):
    master = distilgpt2().to(devices[0])
    model = gpucomm.DataParallel(master, devices)
    tokens = torch.randint(1000, (3, 5), device=devices[0])
    with torch.no_grad():
        outputs = [call(tokens, output_hidden_states=True) for call in (model, model, master)]
    assert [len(output.hidden_states) for output in outputs] == [7, 7, 7]
    assert type(outputs[1]) is type(outputs[2])
    for part in (lambda o: o.hidden_states, lambda o: o.past_key_values.layers[5].keys):
        assert_close(part(outputs[1]), part(outputs[2]), rtol=1e-3, atol=1e-3)


@on_gpus(2)
def test_a_model_that_accelerate_has_prepared():
    program = """
        from accelerate import Accelerator
        model = Accelerator(mixed_precision="fp16").prepare(torch.nn.Linear(4, 4))
        x = torch.randn(6, 4, device="cuda")
        torch.testing.assert_close(gpucomm.DataParallel(model, [0, 1])(x), model(x))
        print("forward" in vars(model), cudasim.take_report().races if "cudasim" in dir() else [])
    """
    assert run_python(program) == "True []"


def fine_tune(folder, resume=None):
    tokens = torch.randint(5000, (12, 8), generator=torch.Generator().manual_seed(0))
    samples = [{"input_ids": row, "labels": row} for row in tokens]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        optim="sgd",
        learning_rate=1e-2,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=2,
        logging_steps=1,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(distilgpt2(), arguments, None, samples, samples[:3])
    trainer.train(resume_from_checkpoint=resume)
    losses = [entry.get("loss", entry.get("eval_loss")) for entry in trainer.state.log_history]
    return type(trainer.model_wrapped), [loss for loss in losses if loss is not None]


@on_gpus(2)
@pytest.mark.pretrained
def test_trainer_gets_the_losses_that_it_gets_with_pytorchs_wrapper(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)  # Trainer takes all that it sees
    theirs, expected = fine_tune(tmp_path / "theirs")
    with gpucomm.patch():
        ours, losses = fine_tune(tmp_path / "ours")
        _, resumed = fine_tune(tmp_path / "resumed", str(tmp_path / "ours" / "checkpoint-2"))
    assert (theirs, ours) == (nn.DataParallel, gpucomm.DataParallel)
    assert len(expected) == 4
    assert losses == pytest.approx(expected, rel=1e-4)
    assert resumed == pytest.approx(expected, rel=1e-4)


def pretrained_resnet18():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision.models import resnet18

    model = resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.to("cuda", memory_format=torch.channels_last)


@on_gpus(2)
@pytest.mark.pretrained
def test_resnet18_with_channels_last_autocast_and_a_gradient_scaler():
    images = torch.randn(4, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    labels = torch.arange(4, device="cuda")

    def train(wrapper):
        model = wrapper(pretrained_resnet18().eval(), [0, 1])
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        scaler = torch.amp.GradScaler(init_scale=16)
        losses = []
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype=torch.float16):
                losses.append(nn.functional.cross_entropy(model(images), labels))
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
        return torch.stack(losses)

    losses = train(gpucomm.DataParallel)
    assert losses[-1] < losses[0]
    assert_close(losses, train(nn.DataParallel), rtol=1e-2, atol=0)


def test_a_cache_with_a_sliding_window():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "sliding_window": 4}
    model = transformers.MistralForCausalLM(transformers.MistralConfig(**sizes, **heads))
    tokens = torch.randint(16, (3, 6))
    outputs = gpucomm.DataParallel(model, ["cpu"] * 2)(tokens), model(tokens)
    assert_close(*(list(output.past_key_values) for output in outputs))


def text_model(name, kind, **options):
    def load():
        model = getattr(transformers, kind).from_pretrained(name, **options)
        return model.eval()  # with dropout, the first eager call would draw other masks

    return load


def text_batch():
    tokens = torch.randint(1, 1000, (4, 6), device=0)
    mask = torch.arange(6, device=0) < torch.randint(3, 7, (4, 1), device=0)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens}


CAPTURED = {
    "distilgpt2": (text_model("distilbert/distilgpt2", "GPT2LMHeadModel"), text_batch),
    "distilbert": (
        text_model("distilbert/distilbert-base-uncased", "DistilBertForMaskedLM"),
        text_batch,
    ),
    "t5": (text_model("google-t5/t5-small", "T5ForConditionalGeneration"), text_batch),
    "resnet18": (
        lambda: pytest.importorskip("torchvision").models.resnet18(),
        lambda: {"x": torch.randn(4, 3, 64, 64, device=0)},
    ),
}


@on_gpus(2)
@pytest.mark.pretrained
@pytest.mark.filterwarnings("error:gpucomm.DataParallel runs without graphs")
@pytest.mark.parametrize("name", CAPTURED)
def test_real_models_replay_as_they_run_eagerly(name):
    load, next_batch = CAPTURED[name]
    model = load().cuda()
    eager, graphed = (gpucomm.DataParallel(model, gpus(2), graphs=flag) for flag in (False, True))

    def step(wrapper, inputs):
        output = wrapper(**inputs)
        loss = getattr(output, "loss", output).mean()
        return list(tensors_in(output)), torch.autograd.grad(loss, list(model.parameters())[:8])

    for _ in range(2):
        step(graphed, next_batch())
    inputs = next_batch()
    with mock.patch.object(graphed, "_step_eagerly", side_effect=AssertionError):
        replayed = step(graphed, inputs)
    assert_close(replayed, step(eager, inputs), rtol=1e-3, atol=1e-3)
