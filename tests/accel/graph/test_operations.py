"""Each operation's compiled values and gradients, against torch's."""

import inspect
import math
import sys
from pathlib import Path

import pytest
import torch
from compiling import assert_compiles, record_into, with_parameters
from torch import distributions, nn
from torch.distributions import Beta, Categorical, Independent, Normal, kl_divergence
from torch.nn import functional

F = functional
ODD = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -2.5, 1e-40, 30.0, -100.0, math.inf, -math.inf, math.nan]
MAKERS = {
    "x": lambda: torch.randn(5, 7),
    "y": lambda: torch.randn(5, 7),
    "row": lambda: torch.randn(7),
    "one": lambda: torch.randn(()),
    "cube": lambda: torch.randn(3, 5, 7),
    "images": lambda: torch.randn(2, 4, 7, 6),
    "p": lambda: torch.rand(5, 7) * 0.9 + 0.05,
    "wide": lambda: torch.randn(5, 7).double(),
    "empty": lambda: torch.randn(5, 0),
    "action": lambda: torch.randint(7, (5,)),
    "index": lambda: torch.randint(5, (5, 7)),
    "n": lambda: torch.randint(-9, 9, (5, 7)),
    "byte": lambda: torch.tensor([1, 2, 7, 128, 200, 254, 255], dtype=torch.uint8),
    "mask": lambda: torch.rand(5, 7) < 0.5,
    "odd": lambda: torch.tensor(ODD),
    "ties": lambda: torch.randint(3, (5, 7)).float(),
}
"""A case's parameters name its inputs."""


def squashed(x, p, y):
    normal = distributions.TransformedDistribution(Normal(x, p), distributions.TanhTransform())
    return Independent(normal, 1).log_prob(y.tanh() * 0.9)


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def each(names, *inputs, **options):
    return [getattr(torch, name)(*inputs, **options) for name in names.split()]


def activations(names, x):
    return [getattr(F, name)(x) for name in names.split()]


def clipped(x, y):
    parameters = [nn.Parameter(x.detach()), nn.Parameter(y.detach())]
    for parameter in parameters:
        parameter.grad = parameter.detach() * 2
    return nn.utils.clip_grad_norm_(parameters, 0.5, foreach=True), [x.grad for x in parameters]


USUAL = {
    "activations": lambda x: activations("relu elu silu gelu leaky_relu softplus mish", x * 3),
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "softmax": lambda cube: (cube.softmax(1), cube.log_softmax(-1), cube.logsumexp((0, -1))),
    "topk": lambda x: (x.topk(3), x.topk(2, 0, largest=False), x.sort(0, descending=True)),
    "errors": lambda x, y: (F.mse_loss(x, y), F.l1_loss(x, y), F.huber_loss(x, y, delta=0.5)),
    "smooth l1": lambda x, y: [F.smooth_l1_loss(x, y, reduction="none", beta=b) for b in (0, 0.5)],
    "cross entropy": lambda x, action, p: (F.cross_entropy(x, action), F.cross_entropy(x, p)),
    "bce": lambda x, p: (
        F.binary_cross_entropy_with_logits(x, p),
        F.binary_cross_entropy(x.sigmoid(), p.detach()),
    ),
    "categorical": lambda x, action: [(d := Categorical(logits=x)).log_prob(action), d.entropy()],
    "normal": lambda x, p, y: (Normal(x, p).log_prob(y), Normal(x, 2.0).entropy()),
    "clamps": lambda x, y: (x.clamp(-0.5, 0.5), x.clamp(min=y), each("minimum maximum", x, y)),
    "gather": lambda x, index, action: (x.gather(0, index), x[torch.arange(5), action - 7]),
    "one hot": lambda action: F.one_hot(action, 7),
    "moments": lambda x: (x.var(0), x.std(), x.mean(-1, True), torch.var_mean(x, 1, correction=0)),
    "clipping": clipped,
}
"""These, and the first modules, are recorded without torch's slow imports."""
OTHERS = {
    "functions": lambda p: each("exp log log1p expm1 log2 sqrt rsqrt sin cos atanh erf sinh", p),
    "more activations": lambda x: activations("selu hardtanh relu6 logsigmoid softsign", x * 3),
    "gamma": lambda p: each("lgamma digamma", torch.cat([p, p * 50, p - 3]).double()),
    "odd values": lambda odd: each("exp log tanh sigmoid relu abs sign sqrt log1p expm1", odd),
    "odd rounding": lambda odd: each("floor ceil trunc round nan_to_num isnan isfinite", odd),
    "odd pairs": lambda odd: each("maximum minimum lt ge eq ne div", odd, odd[:, None]),
    "odd order": lambda odd: [odd.sort(stable=True, descending=x) for x in (False, True)],
    "odd extremes": lambda odd: (odd.max(0), odd.argmin(), odd.amax(), odd[:-1].min(0), odd**0),
    "ties": lambda ties: (ties.max(1), ties.argmin(0), ties.amax(1), ties.sort(stable=True)),
    "promotion": lambda n, x, wide, mask: (n / 2, n * 0.5, n + x, x * wide, mask + mask, n < 0.5),
    "integers": lambda n: (n // -4, n % 4, n.fmod(4), n**2, n**5, ~n, each("floor round ceil", n)),
    "bytes": lambda byte: (byte // byte[:, None], byte + 200, byte.any(), byte.sum(), byte > -1),
    "shifts": lambda n, byte: (n >> 2, n >> n * 10, byte >> byte),
    "remainders": lambda x: ((y := x.detach().round()) // 0.1, y % 0.1, x.fmod(-0.3)),
    "powers": lambda p, y: (p**y, 2**y, p**-1.5, y**3, torch.xlogy(y, p), y.copysign(-p)),
    "logic": lambda mask, n: (mask.all(0), mask.any(), mask.sum(1), mask.logical_xor(n), ~mask),
    "no axes": lambda one: (one.sum(0), one.softmax(0), one.max(), one.argmax(), one.flip(0)),
    "axes of one": lambda x: (x[:1].var(0, correction=0), x[:, :1].softmax(1), x[:1].cumsum(0)),
    "empty": lambda empty, x: (empty.sum(1), empty.prod(1), torch.cat([x, empty], 1)),
    "empty product": lambda empty, row: F.linear(empty, empty.new_zeros(7, 0), row),
    "views": lambda cube: (cube.permute(2, 0, 1).flatten()[3::4], cube[-1, 1:-1].T, cube.unbind(1)),
    "windows": lambda x: (x.unfold(1, 3, 2), x.diagonal(1), x.flip([]), x.flip(0, -1)),
    "joins": lambda x, n: (torch.stack([x, x * 2], -1), torch.cat([n, x]), x.repeat(2, 1, 3)),
    "padding": lambda x: (F.pad(x, (2, -1, 0, 1), value=3.0), x.tril(-1), x.triu(2)),
    "roll": lambda x: (x.roll(2, 1), x.roll(-3), x.roll((1, 9), (0, 1))),
    "scans": lambda x: (x.cumsum(0), x.cumprod(1), x.prod(0), x[0].prod()),
    "indexes": lambda cube, index: (cube[:, index], cube[index % 3, :, index], cube[..., -index]),
    "along": lambda x, index, action: (x.take_along_dim(index, 0), x.index_select(1, action)),
    "scatter": lambda x, y, index: (x.scatter_add(0, index, y), x.scatter(1, index, 2.0)),
    "index add": lambda x, y, action: x.index_add(0, action % 5, y, alpha=2),
    "assignment": lambda x, row, mask, action: (
        assigned(x, (slice(1, 4, 2), ...), row),
        assigned(x, mask, -1.0),
        assigned(x, mask[:, 0], 2.0),
        assigned(x, (torch.arange(5), action), 3.0),
    ),
    "choices": lambda x, y, mask: (x.where(mask, y), x.masked_fill(mask, -1e9).softmax(0)),
    "products": lambda cube, x, row: (cube @ x.T, x @ row, row @ row, torch.outer(row, row)),
    "einsum": lambda cube, x: (
        torch.einsum("abc,bc->ab", cube, x),
        torch.einsum("abc,dc", cube, x),
    ),
    "norms": lambda x, y: (F.normalize(x), F.cosine_similarity(x, y), x.norm(1), x.norm(math.inf)),
    "lerp": lambda x, y, p: (x.lerp(y, 0.9), x.lerp(y, p), x.addcdiv(y, p, value=2)),
    "weighted classes": lambda x, action, p: F.cross_entropy(
        x, action, p[0].detach(), ignore_index=2, label_smoothing=0.1
    ),
    "divergences": lambda x, y, p: (
        kl_divergence(Normal(x, p), Normal(y, 1.0)),
        kl_divergence(Categorical(logits=x), Categorical(p)),
        F.kl_div(x, p, reduction="batchmean"),
    ),
    "beta": lambda x, y, p: [(d := Beta(x.exp() + 1, y.exp())).log_prob(p), d.entropy()],
    "bernoulli": lambda x, mask: distributions.Bernoulli(logits=x).log_prob(mask.float()),
    "squashed": squashed,
    "attention": lambda images, mask: (
        F.scaled_dot_product_attention(images, images * 2, images, is_causal=True),
        F.scaled_dot_product_attention(images[:, :, :5], images, images, mask),
    ),
    "pooling": lambda images: (
        F.max_pool2d(images, 3, 2, 1),
        F.avg_pool2d(images, 2),
        F.avg_pool2d(images, (3, 2), (2, 1), 1),
        F.adaptive_avg_pool2d(images, 1),
    ),
}


def attend(module, cube, mask):
    hidden = mask[:3, :5] & (torch.arange(5) > 0)
    return [module(cube, cube, cube, hidden, need_weights=x)[0] for x in (True, False)]


USUAL_MODULES = {
    "linear": (lambda: nn.Linear(7, 3), "cube"),
    "layer norm": (lambda: nn.LayerNorm(7), "cube"),
    "bare layer norm": (lambda: nn.LayerNorm((5, 7), elementwise_affine=False), "cube"),
    "batch norm": (lambda: nn.BatchNorm1d(7), "x"),
    "frozen batch norm": (lambda: nn.BatchNorm2d(4).eval(), "images"),
    "lstm cell": (lambda: nn.LSTMCell(7, 3), "x"),
    "gru cell": (lambda: nn.GRUCell(7, 3), "x"),
    "convolution": (lambda: nn.Conv2d(4, 3, (3, 2), (2, 3), (1, 0)), "images"),
}
MODULES = USUAL_MODULES | {
    "lstm": (lambda: nn.LSTM(7, 3, bidirectional=True), "cube"),
    "gru": (lambda: nn.GRU(7, 3, 2, batch_first=True), "cube"),
    "rms norm": (lambda: nn.RMSNorm(7), "cube"),
    "group norm": (lambda: nn.GroupNorm(2, 4), "images"),
    "embedding": (lambda: nn.Embedding(5, 3, padding_idx=1), "index"),
    "convolution in one dimension": (lambda: nn.Conv1d(5, 2, 3, 2, 2, bias=False), "cube"),
    "multihead": (lambda: nn.MultiheadAttention(7, 1, batch_first=True), "cube mask", attend),
    "transformer": (lambda: nn.TransformerEncoderLayer(7, 1, 9, 0.0).eval(), "cube"),
}


def case(name):
    torch.manual_seed(0)
    if name in MODULES:
        make, names, *call = MODULES[name]
        function, own = with_parameters(make(), *call)
        names = names.split()
    else:
        function = (USUAL | OTHERS)[name]
        names = inspect.signature(function).parameters
        own = []
    inputs = [MAKERS[x]() for x in names]
    for key, tensor in zip(names, inputs, strict=True):
        tensor.requires_grad_(tensor.is_floating_point() and key != "odd")
    return function, inputs + own


@pytest.mark.parametrize("name", [*USUAL, *OTHERS, *MODULES])
def test_values_and_gradients_equal_torchs(name):
    assert_compiles(*case(name))


@pytest.mark.parametrize(
    "name", ["activations", "softmax", "errors", "normal", "layer norm", "gru cell"]
)
def test_second_order_gradients_equal_torchs(name):
    assert_compiles(*case(name), order=2, tolerance=1e-4)


def test_the_usual_operations_record_without_torchs_slow_imports(shell):
    folders = [str(Path(__file__).parent), str(Path(inspect.getfile(record_into)).parent)]
    code = f"""
import sys
sys.path += {folders}
from test_operations import USUAL, USUAL_MODULES, case, record_into
for name in USUAL | USUAL_MODULES:
    assert not record_into(*case(name), order=1)[0].obstacle, name
    assert not {{"sympy", "torch._dynamo"}} & set(sys.modules), name
"""
    shell.run(sys.executable, "-c", code)
