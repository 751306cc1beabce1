"""Each imported graph is run by TVM's own CPU code, with none of our passes, and compared with PyTorch."""

import functools

import pytest
import torch
import tvm
from torch import nn
from torch.nn import functional as F
from tvm import relax

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.importers import limits
from tvm_cutlass_eval.importers.torch.program import export
from tvm_cutlass_eval.ir.relax_form import is_constant, layer_name
from tvm_cutlass_eval.zoo.torch_model import wrap_module


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def calls(mod):
    return [b.value for b in mod["main"].body.blocks[0].bindings if isinstance(b.value, relax.Call)]


def operators(model):
    return [call.op.name.removeprefix("relax.") for call in calls(model.to_relax())]


def assert_equals_pytorch(module, *inputs):
    model = wrap_module(module, inputs)
    machine = relax.VirtualMachine(tvm.compile(model.to_relax(), "llvm"), tvm.cpu())
    actual = machine["main"](*(tvm.runtime.tensor(x.numpy()) for x in inputs))
    for index, (ours, theirs) in enumerate(zip(actual, model.reference(inputs, "cpu"), strict=True)):
        ours = torch.from_numpy(ours.numpy())
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, msg=f"output {index}: {{}}".format)


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2)
    return norm


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_layers():
    layers = nn.ModuleList(
        [
            nn.Sequential(nn.Conv2d(4, 6, 3, 2, 2, 2, groups=2), batch_norm(6), nn.ReLU6(True)),
            nn.Conv2d(4, 2, (2, 4), padding="same"),
            nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
            nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1),
            nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 3, 2, 1), nn.ConvTranspose1d(2, 3, 2, 2)),
            nn.Linear(7, 3),
            nn.LayerNorm([6, 7]),
            nn.GroupNorm(2, 4),
            nn.InstanceNorm2d(4),
        ]
    )
    assert_equals_pytorch(Net(lambda net, x: [f(x) for f in net.all], all=layers), torch.randn(2, 4, 6, 7))


def test_pools_and_resizes():
    def forward(net, x):
        return [
            F.max_pool2d(x, 3, 2, ceil_mode=True),
            F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 1, 1),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.max_pool1d(x[0], 2),
            F.adaptive_avg_pool2d(x, (4, 3)),
            F.adaptive_max_pool2d(x, (3, 7)),
            F.interpolate(x, (9, 10)),
            F.interpolate(x, (9, 10), mode="nearest-exact"),
            F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.interpolate(x, (9, 10), mode="bilinear", align_corners=True),
            F.interpolate(x, (9, 10), mode="bicubic"),
        ]

    assert_equals_pytorch(Net(forward), torch.randn(1, 2, 6, 7))


def test_arithmetic_and_movement():
    def forward(net, x, ids):
        return [
            F.mish(x) + F.elu(x) + F.gelu(x, approximate="tanh") + F.leaky_relu(x, 0.2) + F.softplus(x, 2),
            torch.sub(1 - x / 2, x.clamp(min=0.1), alpha=3).masked_fill((x > 0.5) & ~(x > 1), 7),
            x.var(1) + x.std(1, correction=0) + x.max(1).values + x.softmax(1).sum(1),
            x.argmax(-1),
            torch.stack(x.roll(1, 2).flip(1).unbind(1), -1).repeat(1, 2, 1)[:, 1::2, -2:],
            F.pad(x, (1, -1, 0, 2), value=3.0).chunk(3, 1)[2],
            x[:, [0, -1], [1, 2]],
            x[ids - 1, :, ids],
            net.table(ids) * (ids // 2 + 0.5)[:, None],
        ]

    assert_equals_pytorch(
        Net(forward, table=nn.Embedding(3, 4)), torch.randn(2, 3, 4), torch.tensor([0, 2, 1])
    )


def test_attention_with_each_kind_of_mask():
    def forward(net, q, k, keep):
        return [
            F.scaled_dot_product_attention(q, k, k, keep[:, None, None], scale=0.3),
            F.scaled_dot_product_attention(q, k, k, is_causal=True),
            F.scaled_dot_product_attention(q[0], k[0], k[0], torch.arange(5.0)[None]),
            F.scaled_dot_product_attention(q, k[:, :1], k[:, :1], enable_gqa=True),
        ]

    keep = torch.arange(5) < torch.tensor([[2], [4]])
    assert_equals_pytorch(Net(forward), torch.randn(2, 2, 3, 4), torch.randn(2, 2, 5, 4), keep)


def test_writes_through_views_and_operators_that_need_decomposing():
    def forward(net, x):
        y = net.norm(x)
        row = y[:, 0]
        y[..., 1:3] = y[..., 1:3].sigmoid()
        y.mul_(2)
        return y, row, F.pixel_shuffle(x, 2), torch.einsum("abcd,abed->abce", x, x)

    assert_equals_pytorch(Net(forward, norm=batch_norm(4)), torch.randn(1, 4, 2, 4))


def test_activations_stay_whole_and_constants_are_folded():
    def forward(net, x):
        x = F.hardsigmoid(F.hardswish(F.silu(F.gelu(net.fc(x))))) + torch.arange(2 * x.shape[-1]).cos()
        return F.scaled_dot_product_attention(x, x, x, torch.zeros_like(x[..., :3])).mean([2, 3])

    found = operators(wrap_module(Net(forward, fc=nn.Linear(4, 8)), torch.randn(1, 2, 3, 4)))
    expected = "matmul add nn.gelu nn.silu extra.hardswish extra.hardsigmoid add nn.attention mean"
    assert [name for name in found if name != "permute_dims"] == expected.split()


def test_weights_name_their_layers():
    module = Net(lambda net, x: net.block(x), block=nn.Sequential(nn.Conv2d(2, 2, 1), batch_norm(2)))
    mod = wrap_module(module, torch.randn(1, 2, 3, 3)).to_relax()
    names = [layer_name(arg) for call in calls(mod) for arg in call.args if is_constant(arg)]
    assert names == ["block.0", "block.0", "block.1", "block.1"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.digamma(), r"aten.digamma.*node 'digamma' in module 'head'.*not supported"),
        (lambda x: x + torch.ones(5), "cannot trace model on 2x3"),
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: x.index_put((x > 0,), x[x > 0].cumsum(0)), "depends on the data"),
        (lambda x: x.index_put((x > 0,), x[x > 1]), "depends on the data"),
        (lambda x: x + torch.rand(3), "aten.rand"),
        (lambda x: x[:, :2].inverse(), "aten.linalg_inv_ex"),
        (lambda x: torch.linspace(x[0, 0], 9, 5, dtype=torch.int64), "aten.linspace"),
        (lambda x: torch._scaled_dot_product_flash_attention_for_cpu(*[x[None, None]] * 3), "first result"),
        (lambda x: x if x.sum() > 0 else -x, "torch.export cannot trace"),
    ],
)
def test_what_cannot_be_imported_is_named(function, message, capfd):
    module = Net(lambda net, x: net.head(x), head=Net(lambda net, x: function(x)))
    with pytest.raises(InputError, match=message):
        wrap_module(module, torch.randn(2, 3)).to_relax()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.log1p, "log1p"),
        (torch.atanh, "atanh"),
        (torch.arctanh, "atanh"),
        (lambda x: (x * 2).log1p_(), "log1p"),
        (lambda x: torch.special.xlog1py(2, x), "log1p"),
    ],
)
def test_a_pole_that_rounding_can_reach_is_refused_in_float64(function, name):
    x = torch.rand(2, 4)
    with pytest.raises(InputError, match=f"aten.{name}.*float64.*cast it to float32"):
        wrap_module(Net(lambda net, x: function(x.double())), x).to_relax()
    with pytest.raises(InputError, match=f"aten.{name}.*float64.*float32 inputs"):
        wrap_module(Net(lambda net, x: function(x.chunk(2)[0])), x.double()).to_relax()
    assert_equals_pytorch(Net(lambda net, x: function(x.double().float())), x)


def test_float64_away_from_such_a_pole_is_imported():
    def forward(net, x, y):
        constant = torch.full((3,), 1e-12 - 1, dtype=torch.float64).log1p()
        return F.softplus(x), F.mish(x), x.logaddexp(-x), x.logaddexp2(-x), (y * (x > 0)).log1p() + constant

    wrap_module(Net(forward), (torch.rand(3).double(), torch.rand(3))).to_relax()


def test_an_operator_with_a_side_effect_may_work_on_constants():
    def forward(net, x):
        x = x.clone()
        x[0] += 1  # a write through a view has the graph decomposed
        return x @ (2 * torch.eye(3)).inverse()

    assert_equals_pytorch(Net(forward), torch.randn(2, 3))


def test_the_cpus_own_attention_operator():
    attend = torch._scaled_dot_product_flash_attention_for_cpu
    module = Net(lambda net, x: attend(x, x.sin(), x.cos(), 0.0, True, scale=0.3)[0])
    assert_equals_pytorch(module, torch.randn(2, 3, 5, 8))


def test_limits(monkeypatch):
    huge = Net(lambda net, x: x.expand(2**16, 2**15) + 1)
    with pytest.raises(InputError, match="2,147,483,648 elements"):
        wrap_module(huge, torch.randn(1, 1)).to_relax()
    monkeypatch.setattr(limits, "MAX_NODES", 2)
    with pytest.raises(InputError, match="3 operators"):
        wrap_module(Net(lambda net, x: x.sin().cos().exp()), torch.randn(1)).to_relax()


def test_too_many_operators_are_refused_before_tracing(monkeypatch):
    steps = []

    def forward(net, x):
        for step in range(10**6):
            steps.append(step)
            x = x.sin().add_(x.shape[0]).contiguous()
        return x

    monkeypatch.setattr(limits, "MAX_NODES", 100)
    monkeypatch.delattr(torch.export, "export")
    with pytest.raises(InputError, match="at least 101 operators"):
        wrap_module(Net(forward), torch.randn(2)).to_relax()
    assert len(steps) == 51


def test_tracing_leaves_nothing_in_a_model_that_keeps_a_table():
    def forward(net, x):
        if not hasattr(net, "table"):
            net.table = torch.arange(3.0)
        return x + net.table

    assert_equals_pytorch(Net(forward), torch.randn(3))


def test_a_model_that_changes_its_parameter_is_refused():
    def forward(net, x):
        return net.fc(x) + net.fc.bias.add_(1)

    with pytest.raises(InputError, match=r"changes its parameter 'fc\.bias'"):
        wrap_module(Net(forward, fc=nn.Linear(2, 2)), torch.randn(2)).to_relax()


def test_the_users_module_and_inputs_are_left_alone():
    module = nn.Sequential(nn.ReLU(inplace=True), batch_norm(2)).half()
    x = torch.randn(2, 2, 3, 3).half()
    before = [tensor.clone() for tensor in (x, *module.state_dict().values())]
    model = wrap_module(module, x)
    model.to_relax()
    assert model.reference([x], "cpu")[0].dtype == torch.float32
    assert module.training and module[1].weight.requires_grad
    torch.testing.assert_close([x, *module.state_dict().values()], before, rtol=0, atol=0)


def test_the_fingerprint_follows_graph_weights_and_shapes():
    def fingerprint(factor=2, bias=0.0, rows=1):
        fc = nn.Linear(2, 2)
        nn.init.eye_(fc.weight), nn.init.constant_(fc.bias, bias)
        return wrap_module(Net(lambda net, x: net.fc(x) * factor, fc=fc), torch.randn(rows, 2)).fingerprint()

    assert fingerprint() == fingerprint()
    assert len({fingerprint(), fingerprint(factor=3), fingerprint(bias=1.0), fingerprint(rows=2)}) == 4


def test_an_import_leaves_no_table_without_data_in_a_librarys_cache():
    ramp = functools.cache(torch.arange)

    class Cached(torch.nn.Module):
        def forward(self, x):
            return x + (torch.arange if torch.compiler.is_compiling() else ramp)(3)

    export(Cached(), [torch.zeros(3)], "the model")
    assert ramp(3).tolist() == [0, 1, 2]


def test_complex_products_between_views_of_pairs():
    def forward(net, x, y):
        a, b = map(torch.view_as_complex, (x, y))
        return [torch.view_as_real(each) for each in (a * net.table, net.table[:1] * a, a * b, a * a)]

    module = Net(forward)
    module.register_buffer("table", torch.randn(5, 3, dtype=torch.complex64))
    assert_equals_pytorch(module, torch.randn(2, 5, 3, 2), torch.randn(3, 2))
    added = Net(lambda net, x: torch.view_as_real(torch.view_as_complex(x) + 1j))
    with pytest.raises(InputError, match="view_as_complex"):
        wrap_module(added, torch.randn(3, 2)).to_relax()
