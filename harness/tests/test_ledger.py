import pytest
import torch
from ssd_bench.ledger import Kind, Ledger, Place, dtype_name
from ssd_bench.torch.tracer import Tracer


def test_a_place_stands_for_every_layer_and_knows_its_own():
    assert Place.of("model.layers.12.experts.3.fc1") == ("model.layers.*.experts.*.fc1", 12)
    assert Place.of("lm_head") == ("lm_head", None)


@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.uint8, "u8"), (torch.int64, "i64")]
)
def test_types_are_named_as_the_driver_names_them(dtype, name):
    assert dtype_name(dtype) == name


def test_steps_that_are_passed_over_leave_only_their_net_effect():
    ledger, kind = Ledger(), Kind("x", "x.py:1", "u8", (1,), 1, "activations")
    old = ledger.make(kind, None)
    passing, kept = ledger.make(kind, None), ledger.make(kind, None)
    ledger.free(passing)
    ledger.free(old)
    ledger.keep_net_effect(1)
    assert ledger.events == [old, -old, kept]


def test_a_view_makes_no_buffer_and_keeps_its_base_alive():
    with Tracer() as tracer:
        view = torch.ones(4, 8)[1:]
        assert tracer.ledger.events == [1]
        del view
    tracer.remove_hooks()
    assert tracer.ledger.events == [1, -1]
    assert [kind.bytes for kind in tracer.ledger.kinds] == [128]
