"""Spill to the host, under real kernels."""

import gpumem
import pytest
import torch

MIB = 1 << 20


@pytest.fixture(autouse=True)
def spill():
    gpumem.set_spill(4096 * MIB)
    yield
    gpumem.set_spill(None)


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def train(steps):
    """Returns the losses and last weights of a model whose logits are most of its memory."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 32_000)).cuda()
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(steps):
        logits = model(torch.randn(4096, 256, device="cuda"))
        loss = torch.nn.functional.cross_entropy(logits, torch.randint(32_000, (4096,), device="cuda"))
        del logits
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model[0].weight.cpu()


@pytest.mark.parametrize("percent_over", [2, 10])
def test_a_step_over_the_limit_gives_the_same_bits_and_takes_little_more_than_is_missing(percent_over):
    losses, weights = train(3)
    live = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    failures = torch.cuda.memory_stats()["num_ooms"]
    bound = live * 100 // (100 + percent_over)
    gpumem.set_limit(bound)
    try:
        tight_losses, tight_weights = train(3)
    finally:
        gpumem.set_limit(None)
    assert tight_losses == losses
    assert torch.equal(tight_weights, weights)
    assert live - bound <= gpumem.memory()["peak_host"] <= live - bound + 64 * MIB
    assert torch.cuda.memory_stats()["num_ooms"] == failures


def test_copies_and_fills_cross_from_the_device_to_the_host(limit):
    limit(64 * MIB)
    split, on_host = empty(128 * MIB).zero_(), empty(128 * MIB)
    assert gpumem.memory()["spilled"] >= 160 * MIB
    pattern = torch.randint(256, (128 * MIB,), dtype=torch.uint8)
    assert not split.cpu().any()
    assert torch.equal(on_host.copy_(split.copy_(pattern)).cpu(), pattern)


def test_a_sleep_and_a_wake_bring_a_tensor_to_the_device(limit):
    limit(128 * MIB)
    ballast, stays = empty(100 * MIB), empty(100 * MIB).fill_(7)
    assert gpumem.memory()["spilled"] >= 40 * MIB
    del ballast
    gpumem.sleep()
    gpumem.wake()
    assert gpumem.memory()["host"] == 0
    assert (stays.cpu() == 7).all()


def test_a_batch_size_finder_gets_its_error_from_a_backward_pass_too(limit):
    limit(200 * MIB)

    def fits(mib):
        weights = torch.ones(mib * MIB // 4, device="cuda", requires_grad=True)
        try:
            weights.sum().backward()  # the gradient is as large again, and is made on PyTorch's own thread
        except torch.OutOfMemoryError:
            return False
        return True

    with gpumem.no_spill():
        assert [fits(mib) for mib in (64, 128)] == [True, False]
        assert gpumem.memory()["peak_host"] == 0
    assert fits(128)


def test_cudnn_autotunes_on_the_device_alone_under_no_spill(limit):
    limit(256 * MIB)
    conv, x = torch.nn.Conv2d(64, 64, 3).cuda(), torch.randn(16, 64, 57, 57, device="cuda")
    with gpumem.no_spill(), torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        y = conv(x)
        y.sum().backward()
    assert gpumem.memory()["peak_host"] == 0
    torch.testing.assert_close(y.cpu(), conv.cpu()(x.cpu()), rtol=1e-3, atol=1e-3)


def test_the_launcher_allows_spill_and_the_log_names_the_line(launch):
    code = "import gpumem, torch\ngpumem.set_limit(64 << 20)\nx = torch.ones(32 << 20, device='cuda')\nprint(x.cpu().sum().item())"
    result = launch(code, "--spill", "1GiB")
    assert result.last == str(float(32 << 20))
    assert "script.py:3" in result.stderr
    assert result.stderr.count("no_spill") == 1
