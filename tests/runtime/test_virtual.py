import pytest
import torch

from shardstudio.runtime import operations, virtual


def test_torch_reports_the_cards_as_its_accelerator(machine):
    assert torch.accelerator.current_accelerator().type == "vgpu"
    assert torch.accelerator.device_count() == 8


@pytest.mark.parametrize("other", ["vgpu:1", "cpu"])
def test_mixed_devices_are_refused(machine, other):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        torch.ones(2, device="vgpu:0") + torch.ones(2, device=other)


def test_cpu_scalars_and_indices_are_accepted_as_on_cuda(machine):
    values = torch.arange(4.0, device="vgpu:1")
    assert (values * torch.tensor(2.0))[torch.tensor([3])].tolist() == [6.0]


def test_a_full_card_raises_and_recovers():
    card = virtual.install([1000]).cards[0]
    held = torch.zeros(200, device="vgpu:0")
    view = held[:10]
    with pytest.raises(torch.OutOfMemoryError, match="GPU 0 has a total capacity"):
        held + 1
    del held
    assert card.allocated_bytes == 800
    del view
    assert (card.allocated_bytes, card.peak_bytes) == (0, 800)


def test_a_cpu_generator_cannot_fill_a_card(machine):
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(2, device="vgpu:0", generator=torch.Generator())


@pytest.mark.parametrize("weightless", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_linear_layer_costs_what_its_parts_do(weightless, has_bias):
    def counted(linear):
        card = virtual.install([2**30], weightless=weightless).cards[0]
        result = linear(*(tensor.to("vgpu:0") for tensor in arguments))
        return result.cpu(), card.flops, card.peak_bytes

    arguments = [torch.rand(2, 512, 8), torch.rand(1024, 8), *[torch.rand(1024)] * has_bias]
    whole, *costs = counted(torch.nn.functional.linear)
    parts, *expected = counted(torch.ops.aten.linear.default.decompose)
    assert torch.equal(whole, parts)
    assert costs == expected


def test_a_shape_that_is_remembered_follows_a_numbers_type_and_a_factor_that_decides_it():
    virtual.install([2**40], weightless=True)
    whole = torch.empty(1, 1, 2**10, 2**10, dtype=torch.int32, device="vgpu:0")
    dtypes = [(whole * number).dtype for number in (2, 0.5, 0.25)]
    assert dtypes == [torch.int32, torch.float32, torch.float32]
    for step, length in ((1.0, 8), (2.0, 4)):
        made, _ = operations.run_on_shapes(
            torch.ops.aten.arange.start_step, (0, 8, step), {"device": "meta"}
        )
        assert len(made) == length


def test_weightless_cards_count_memory_and_flops_without_values():
    card = virtual.install([2**40], weightless=True).cards[0]
    square = torch.empty(2**17, 2**17, device="vgpu:0")
    product = square @ square
    assert product.shape == square.shape
    assert (card.allocated_bytes, card.flops) == (2 * 4 * 2**34, 2 * 2**51)


def test_what_inference_mode_made_moves_between_devices(machine):
    with torch.inference_mode():
        made = torch.ones(2, 3).to("vgpu:0") * 2
        assert made.to("vgpu:1").device == torch.device("vgpu:1")
    assert made.cpu().numpy().sum() == 12
