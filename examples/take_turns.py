"""A trainer and a generator take turns on a GPU that cannot hold both. Run it with `python -m gpumem examples/take_turns.py`.

Each is a process that uses 55% of the GPU, and sleeps while the other works. The model learns to count. The trainer
shares its weights once, and their pages stay on the GPU while it sleeps, so the generator can copy them in each turn.
"""

import multiprocessing.connection

import gpumem
import torch

SHARE, TURNS, TOKENS, WIDTH, LAYERS = 0.55, 3, 64, 1024, 4


def build() -> torch.nn.Module:
    layers = [layer for _ in range(LAYERS) for layer in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU())]
    return torch.nn.Sequential(torch.nn.Embedding(TOKENS, WIDTH), *layers, torch.nn.Linear(WIDTH, TOKENS)).cuda().bfloat16()


def count(model: torch.nn.Module, text: torch.Tensor) -> torch.Tensor:
    """Fills a text from its first token on."""
    for i in range(len(text) - 1):
        text[i + 1] = model(text[i : i + 1]).argmax()
    return text


def hand_over(name: str, *discard: gpumem.Pool) -> None:
    slept = gpumem.sleep(discard=discard)
    print(f"The {name} gave up {slept.released >> 20:,} MiB and saved {slept.saved >> 20:,}. Bytes that stayed: {slept.stayed}", flush=True)


def generate(trainer: multiprocessing.connection.Connection, size: int) -> None:
    torch.set_grad_enabled(False)
    with gpumem.Pool("weights", read_only=True):
        model = build()
    with gpumem.Pool("kv") as kv:  # it stands for a KV cache, whose bytes are of no use after the weights change
        cache = torch.empty(size // 8, dtype=torch.int64, device="cuda")
    text, graph = cache[:9], torch.cuda.CUDAGraph()
    model(text[:1].zero_())
    with torch.cuda.graph(graph):
        count(model, text)
    hand_over("generator", kv)
    trainer.send(None)
    weights = trainer.recv()
    for _ in range(TURNS):
        trainer.recv()
        gpumem.wake()
        model.load_state_dict(weights)
        text.zero_()
        graph.replay()
        generated = text.tolist()
        hand_over("generator", kv)
        trainer.send(generated)


def train(generator: multiprocessing.connection.Connection, size: int) -> None:
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    batch = size // ((2 * LAYERS + 2) * 2 * WIDTH)  # so that a step's activations have about that size
    generator.send(model.state_dict())
    for _ in range(TURNS):
        for _ in range(4):
            tokens = torch.randint(TOKENS, (batch,), device="cuda")
            torch.nn.functional.cross_entropy(model(tokens).float(), (tokens + 1) % TOKENS).backward()
            optimizer.step()
            optimizer.zero_grad()
        expected = count(model, torch.zeros(9, dtype=torch.int64, device="cuda")).tolist()
        hand_over("trainer")
        generator.send(None)
        generated = generator.recv()
        print("Generated", generated, "as the trainer does" if generated == expected else f"but the trainer gives {expected}", flush=True)
        gpumem.wake()


def main() -> None:
    size = int(SHARE * torch.cuda.mem_get_info()[1])
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    generator = context.Process(target=generate, args=(theirs, size), daemon=True)
    generator.start()
    theirs.close()
    ours.recv()  # the generator is asleep
    train(ours, size)
    generator.join()


if __name__ == "__main__":
    main()
