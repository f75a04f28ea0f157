"""Real models with random weights. Each function builds one, and returns a function that runs a pass of steps."""

import random
from collections.abc import Callable, Sequence

import torch
import torchvision
import transformers
from torch import Tensor

# A pass returns one result for each of its steps.
Pass = Callable[[], list[Tensor]]

VOCABULARY = 64_000
GRAPH_TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048)


def tokens(batch: int, length: int, below: int = VOCABULARY) -> Tensor:
    return torch.randint(below, (batch, length), device="cuda")


def trainer(model: torch.nn.Module, loss_of: Callable[[int], Tensor], autocast: bool = True) -> Callable[[int], Tensor]:
    """Returns a function that trains for one step on inputs of a size."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)

    def step(size: int) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = loss_of(size)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def language_loss(model: torch.nn.Module, text: Tensor) -> Tensor:
    return model(input_ids=text, labels=text, use_cache=False).loss


def llama() -> torch.nn.Module:
    """Returns a Llama of 0.5 billion parameters."""
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=1536, intermediate_size=4096, num_hidden_layers=12, num_attention_heads=12, num_key_value_heads=4
    )
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(config).bfloat16()


def job_of_16_gib() -> tuple[Callable[[], object], Callable[[], list[Tensor]]]:
    """Returns a training step, and a function that lists the weights, gradients and optimizer's state that it leaves."""
    config = transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=18, num_attention_heads=16, vocab_size=36_000
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = language_loss(model, tokens(4, 1024, config.vocab_size))
        loss.backward()
        optimizer.step()

    return step, lambda: [tensor for p in model.parameters() for tensor in (p, p.grad, *optimizer.state[p].values())]


def varied(count: int, low: int, high: int) -> list[int]:
    return random.Random(high).sample(range(low, high + 1), count)


def tiny_operations() -> Pass:
    x = torch.ones(256, device="cuda")

    def run() -> list[Tensor]:
        y = x
        for _ in range(3000):
            y = y * 0.5 + x
        return [y]

    return run


def qwen_generate() -> Pass:
    config = transformers.Qwen2Config(
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=14,
        num_attention_heads=12,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        model = transformers.Qwen2ForCausalLM(config).bfloat16().eval()
    prompt = tokens(4, 64)
    return lambda: [model.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=8, max_new_tokens=8, pad_token_id=0)]


def t5_small_batches() -> Pass:
    config = transformers.T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12, decoder_start_token_id=0)
    with torch.device("cuda"):
        model = transformers.T5ForConditionalGeneration(config).bfloat16()
    text, labels = tokens(4, 128, config.vocab_size), tokens(4, 32, config.vocab_size)
    step = trainer(model, lambda _: model(input_ids=text, labels=labels).loss, autocast=False)
    return lambda: [step(0)]


def llama_train() -> Pass:
    model = llama()
    step = trainer(model, lambda length: language_loss(model, tokens(8, length)))
    return lambda: [step(1024)]


def gpt2_train() -> Pass:
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=1024, n_layer=24, n_head=16))
    step = trainer(model, lambda length: language_loss(model, tokens(4, length, 50_257)))
    return lambda: [step(512) for _ in range(5)]


def llama_finetune() -> Pass:
    model = llama()
    model.gradient_checkpointing_enable()
    step = trainer(model, lambda length: language_loss(model, tokens(4, length)))
    return lambda: [step(length) for length in varied(6, 200, 2048)]


def llama_generate() -> Pass:
    model = llama().eval()

    def generate(batch: int, length: int) -> Tensor:
        prompt = tokens(batch, length)
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=8, max_new_tokens=8, pad_token_id=0)

    return lambda: [generate(*shape) for shape in zip(varied(4, 8, 48), varied(4, 100, 1500), strict=True)]


def classifier(build: Callable[[], torch.nn.Module], sides: Sequence[int]) -> Pass:
    """Trains a model of images for one step on each size of them."""
    with torch.device("cuda"):
        model = build().to(memory_format=torch.channels_last)

    def loss_of(side: int) -> Tensor:
        images = torch.randn(96, side, side, 3, device="cuda").permute(0, 3, 1, 2)
        return torch.nn.functional.cross_entropy(model(images), tokens(96, 1, 1000)[:, 0])

    step = trainer(model, loss_of)
    return lambda: [step(side) for side in sides]


def resnet_multiscale() -> Pass:
    return classifier(torchvision.models.resnet50, [32 * side for side in varied(6, 4, 9)])


def bert_streams() -> Pass:
    config = transformers.BertConfig(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096)
    with torch.device("cuda"):
        model = transformers.BertModel(config).bfloat16().eval()
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()

    @torch.no_grad()
    def serve(number: int, batch: int, length: int) -> Tensor:
        with torch.cuda.stream(streams[number % len(streams)]):
            return model(tokens(batch, length, config.vocab_size)).pooler_output

    return lambda: [serve(n, *shape) for n, shape in enumerate(zip(varied(16, 8, 96), varied(16, 64, 512), strict=True))]


class Graphs:
    """A server's start-up: a transformer and its softmax, captured into one pool for each count of tokens."""

    def __init__(self, order: Sequence[int]) -> None:
        on = {"device": "cuda", "dtype": torch.bfloat16}
        layers = [torch.nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True, **on) for _ in range(8)]
        self.model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 2048, **on), *layers, torch.nn.Linear(2048, VOCABULARY, **on))
        self.model.eval().requires_grad_(False)
        self.order, self.text = order, tokens(1, max(order))
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self.graphs: list[tuple[torch.cuda.CUDAGraph, Tensor]] = []
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            for count in order:
                self.forward(count)

    def forward(self, count: int) -> Tensor:
        return self.model(self.text[:, :count]).float().softmax(-1).amax(-1)

    def capture(self) -> None:
        for count in self.order:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self.pool, stream=self.stream):
                self.graphs.append((graph, self.forward(count)))

    def replay(self) -> list[Tensor]:
        results = []
        for graph, output in self.graphs:
            graph.replay()
            results.append(output.clone())
        return results


def graphs() -> Pass:
    server = Graphs(GRAPH_TOKENS)
    server.capture()
    return server.replay


ALL: dict[str, Callable[[], Pass]] = {
    build.__name__.replace("_", "-"): build
    for build in (
        *(tiny_operations, qwen_generate, t5_small_batches),  # bound by the host
        *(llama_train, gpt2_train, llama_finetune, llama_generate, resnet_multiscale, bert_streams, graphs),
    )
}

# Each of these passes is one training step, always of the same size.
ONE_STEP: dict[str, Callable[[], Pass]] = {
    "llama-train": llama_train,
    "resnet-train": lambda: classifier(torchvision.models.resnet50, [224]),
    "vit-train": lambda: classifier(torchvision.models.vit_b_16, [224]),
}
