"""Small PyTorch networks of each family, with the shape of one input."""

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY = 20


class Lambda(nn.Module):
    """`function(self, x)`, with `parts` as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 6, 3), nn.Tanh(), nn.AvgPool2d(2), nn.Dropout(0.3)),
        *(nn.Flatten(), nn.Linear(24, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 5), nn.Softmax(1)),
    )


def resnet():
    def block(m, x):
        y = m.bn2(m.conv2(m.relu(m.bn1(m.conv1(x)))))
        y += m.downsample(x)
        return m.relu(y)

    def basic(a, b, stride):
        return Lambda(
            block,
            conv1=nn.Conv2d(a, b, 3, stride, 1, bias=False),
            bn1=nn.BatchNorm2d(b),
            relu=nn.ReLU(inplace=True),
            conv2=nn.Conv2d(b, b, 3, 1, 1, bias=False),
            bn2=nn.BatchNorm2d(b),
            downsample=nn.Conv2d(a, b, 1, stride) if stride > 1 else nn.Identity(),
        )

    return Lambda(
        lambda m, x: m.fc(torch.flatten(m.pool(m.layer1(m.stem(x))), 1)),
        stem=nn.Sequential(nn.Conv2d(3, 4, 7, 2, 3), nn.MaxPool2d(3, 2, 1)),
        layer1=nn.Sequential(basic(4, 4, 1), basic(4, 6, 2)),
        pool=nn.AdaptiveAvgPool2d(1),
        fc=nn.Linear(6, 5),
    )


def mobilenet():
    excite = Lambda(
        lambda m, x: x * m.gate(x.mean((2, 3), keepdim=True)),
        gate=nn.Sequential(nn.Conv2d(8, 2, 1), nn.SiLU(), nn.Conv2d(2, 8, 1), nn.Hardsigmoid()),
    )
    inverted = nn.Sequential(
        *(nn.Conv2d(4, 8, 1), nn.ReLU6(), nn.Conv2d(8, 8, 5, padding=2, groups=8), nn.BatchNorm2d(8)),
        *(nn.Hardswish(), excite, nn.Conv2d(8, 4, 1)),
    )
    return Lambda(
        lambda m, x: F.log_softmax(m.fc((m.block(y := m.stem((x - m.mean) / 0.25)) + y).mean((2, 3))), 1),
        mean=nn.Buffer(torch.tensor([0.4, 0.5, 0.6]).view(1, 3, 1, 1)),
        stem=nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 4, 3, 2), nn.LeakyReLU(0.1)),
        block=inverted,
        fc=nn.Linear(4, 5),
    )


def assorted():
    def shuffle(m, x):
        return x.view(x.shape[0], 2, 3, *x.shape[2:]).transpose(1, 2).reshape(x.shape)

    return nn.Sequential(
        *(nn.Conv2d(3, 6, 3, padding=2, dilation=2, padding_mode="reflect"), nn.GroupNorm(2, 6), nn.PReLU(6)),
        *(Lambda(shuffle), nn.ELU(), nn.MaxPool2d(3, 2, ceil_mode=True), nn.InstanceNorm2d(6, affine=True)),
        *(nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2), nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.Mish()),
        Lambda(lambda m, x: torch.cat([x, m.side(x)], 1), side=nn.Conv2d(4, 4, 1)),
        *(
            nn.PixelShuffle(2),
            nn.Upsample(scale_factor=1.5, mode="bilinear"),
            nn.Conv2d(2, 1, 3),
            nn.Sigmoid(),
        ),
    )


def recurrent(kind, batch_first, **settings):
    def forward(m, x):
        y, state = m.rnn(x if batch_first else x.transpose(0, 1))
        last = y[:, -1] if batch_first else y[-1]
        return m.fc(torch.cat([last, state[1][0] if kind is nn.LSTM else state[-1]], 1))

    width = 4 * (2 + settings.get("bidirectional", False))
    return Lambda(forward, rnn=kind(3, 4, batch_first=batch_first, **settings), fc=nn.Linear(width, 5))


def text_cnn():
    return Lambda(
        lambda m, x: m.fc(F.relu(m.conv(m.embed(x).permute(0, 2, 1))).amax(2)).sigmoid().squeeze(1),
        embed=nn.Embedding(VOCABULARY, 4),
        conv=nn.Conv1d(4, 5, 3),
        fc=nn.Linear(5, 1),
    )


def transformer():
    def forward(m, x):
        y = m.embed(x) * 2.5 + m.places(torch.arange(x.shape[1]))
        return m.fc(m.encoder(y, src_key_padding_mask=x == 0)[:, 0])

    layer = nn.TransformerEncoderLayer(8, 2, 12, activation="gelu", batch_first=True)
    return Lambda(
        forward,
        embed=nn.Embedding(VOCABULARY, 8),
        places=nn.Embedding(30, 8),
        encoder=nn.TransformerEncoder(layer, 2, enable_nested_tensor=False),
        fc=nn.Linear(8, 5),
    )


def vit():
    def forward(m, x):
        y = (
            torch.cat([m.token.expand(x.shape[0], -1, -1), m.patches(x).flatten(2).transpose(1, 2)], 1)
            + m.places
        )
        q, k, v = m.qkv(m.norm(y)).reshape(x.shape[0], 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
        y = y + m.mlp(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return {"features": y, "logits": m.fc(y[:, 0])}["logits"]

    return Lambda(
        forward,
        patches=nn.Conv2d(3, 8, 4, 4),
        token=nn.Parameter(torch.randn(1, 1, 8)),
        places=nn.Parameter(torch.randn(1, 5, 8)),
        norm=nn.LayerNorm(8),
        qkv=nn.Linear(8, 24),
        mlp=nn.Sequential(nn.Linear(8, 6), nn.GELU("tanh"), nn.Linear(6, 8)),
        fc=nn.Linear(8, 5),
    )


def video():
    return Lambda(
        lambda m, x: m.rnn(m.frames(x.flatten(0, 1)).view(x.shape[0], 2, -1))[0][:, -1],
        frames=nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)),
        rnn=nn.GRU(3, 4, batch_first=True),
    )


NETS = {
    "lenet": (lenet, (1, 12, 12)),
    "resnet": (resnet, (3, 18, 16)),
    "mobilenet": (mobilenet, (3, 10, 12)),
    "assorted": (assorted, (3, 8, 10)),
    "lstm": (lambda: recurrent(nn.LSTM, True, num_layers=2, bidirectional=True), (6, 3)),
    "gru": (lambda: recurrent(nn.GRU, False, num_layers=2), (6, 3)),
    "rnn": (lambda: recurrent(nn.RNN, False, nonlinearity="relu", bidirectional=True), (6, 3)),
    "text_cnn": (text_cnn, (7,)),
    "transformer": (transformer, (7,)),
    "vit": (vit, (3, 8, 8)),
    "video": (video, (2, 1, 6, 6)),
}


def make(name, rows=4):
    """The network in eval mode, with no normalisation left at its first values, and a batch for it."""
    torch.manual_seed(0)
    build, shape = NETS[name]
    module = build().eval()
    for key, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor += torch.rand_like(tensor) * (1 if key.endswith("var") else 0.3)
    if len(shape) > 1:
        return module, torch.randn(rows, *shape)
    tokens = torch.randint(1, VOCABULARY, (rows, *shape))
    tokens[1, 4:] = 0
    return module, tokens
