"""Modules that use their weights in the ways that trip offloading tools. Each maps (batch, WIDTH) to the same."""

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import tracereel
from simulator.offloading.arrangement import Arrangement, Options
from simulator.offloading.weights import find_blocks

WIDTH = 24
X = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(0))


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def forward(self, x):
        x = x[None]
        return self.attention(x, x, x, need_weights=False)[0][0]


class MaskedEncoder(nn.Module):
    """Its fast path, which any hook or `__torch_function__` turns off, gives other values at the padding."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True), 2)

    def forward(self, x):
        mask = torch.arange(len(x), device=x.device) >= torch.tensor([[len(x)], [2]], device=x.device)
        return self.encoder(torch.stack([x, -x]), src_key_padding_mask=mask).sum(0)


class ReadsItsChildren(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = linear(), linear()

    def forward(self, x):
        both = torch.cat([self.a.weight[:10], self.b.weight.t()[10:]])
        crossed = F.linear(torch.stack([x, x]).transpose(0, 1), self.a.weight, self.b.bias)[:, 0]
        return self.a(x) @ both + crossed * self.b.bias[0].item() + self.b.weight.T.reshape(-1)[:WIDTH]


class SharesStorage(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = linear(), linear(), linear()
        self.b.weight = nn.Parameter(self.a.weight.data.t())
        flat = torch.randn(2 * WIDTH + 1)
        self.a.bias, self.b.bias, self.c.bias = (nn.Parameter(flat[i : i + WIDTH]) for i in (1, 7, WIDTH + 1))

    def forward(self, x):
        return self.c(self.b(self.a(x)))


class HoldsTensorsItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.scale = linear(), nn.Parameter(torch.randn(WIDTH, WIDTH) / 5)
        self.extras = nn.ParameterList([torch.randn(WIDTH), torch.randn(())])
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("order", torch.randperm(WIDTH))
        self.register_buffer("keep", torch.rand(WIDTH) > 0.2)
        self.register_buffer("nothing", torch.zeros(0))
        self.in_a_list = [self.inner.bias]

    def forward(self, x):
        x = self.norm(self.inner(x @ self.scale) + self.extras[0] * self.extras[1] + self.in_a_list[0])
        return torch.cat([x[:, self.order] * self.keep, self.nothing], dim=1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(WIDTH, WIDTH), nn.utils.parametrizations.weight_norm(linear())

    def forward(self, x):
        return self.out(self.lstm(x)[0])


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, count):
        return {"rows": self.rows[:count]}


class ReturnsItsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.after = Table(), linear()

    def forward(self, x):
        rows = self.table(len(x))["rows"]
        return self.after(x) + rows


class Borrower(nn.Linear):
    """Calls one layer, and reads another's weight, neither of which is its child."""

    def forward(self, x):
        weight = self.weight
        return F.linear(self.others[0](x) @ self.others[1].weight, weight, self.bias)


class Borrows(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.borrower = linear(), linear(), Borrower(WIDTH, WIDTH)
        self.borrower.others = (self.a, self.b)

    def forward(self, x):
        return self.borrower(x)


class Routed(nn.Module):
    """Which children run, how often and in what order depends on the input."""

    def __init__(self, children=None):
        super().__init__()
        self.options = nn.ModuleList(children or [linear() for _ in range(4)])

    def forward(self, x):
        for choice in (x[0, :3].abs() * 1000).long().tolist():
            x = self.options[choice % len(self.options)](x).tanh()
        return x


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(first := linear(), linear(), first, linear())
        self[3].weight = self[1].weight


KINDS = [
    Attention,
    MaskedEncoder,
    ReadsItsChildren,
    SharesStorage,
    HoldsTensorsItself,
    Recurrent,
    ReturnsItsWeights,
    Borrows,
    Routed,
    Tied,
]


def misaligned():
    """Its floats lie two bytes off, as `from_pretrained` leaves those of a file whose header is not padded."""
    layer = linear()
    memory = torch.cat([torch.zeros(2, dtype=torch.uint8), layer.weight.detach().view(torch.uint8).flatten()])
    layer.weight = nn.Parameter(torch.frombuffer(memory.numpy(), dtype=torch.float32, offset=2).view(WIDTH, WIDTH))
    return layer


def smallest_budget(net, device="cpu"):
    options = Options.checked(device=device)
    blocks = find_blocks(net, None, options.device.torch_device, options.device.alignment)
    return Arrangement.planned(net, blocks, options).smallest_budget


def plain(kind=linear, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(kind(), kind(), kind(), kind()).eval()


def on_meta(kind=linear):
    with torch.device("meta"):
        return plain(kind)


def saved(net, folder):
    save_file({name: value.clone() for name, value in net.state_dict().items()}, path := folder / "net.safetensors")
    return path


def tight(net, **options):
    return tracereel.offload(net, **{"gpu": smallest_budget(net), "device": "cpu"} | options)


def offloaded(kind=linear, **options):
    return tight(plain(kind), **options)
