"""A few lines of code that deal the samples exactly as the recorded run did."""

from scenes.storyboards.dataloader.cast import Cast

LINE_LENGTH = 43


def listing(cast: Cast) -> list[str]:
    """Empty where the run depends on what the trace does not hold, such as a sampler of the user's own."""
    run, settings = cast.run, cast.run.settings
    batch_size, deal, seed = run.setting("batch_size", int), run.setting("deal", str), run.setting("seed", int)
    plain = run.engine == "tracereel" and not settings.get("sampler") and not settings.get("stream_workers")
    from_the_start = cast.start == cast.first.epoch.number == 0 and not cast.first.epoch.resumed
    if not (plain and from_the_start and cast.size and batch_size and deal in ("batches", "split", "stride", "none")):
        return []
    if cast.stream:
        lines = ["class Stream(IterableDataset):", "    def __iter__(self):", f"        yield from range({cast.size})"]
    else:
        lines = [f"data = range({cast.size})"]
    loading = ["Stream()" if cast.stream else "data", f"batch_size={batch_size}"]
    loading += [f"{name}=True" for name in ("shuffle", "drop_last") if settings.get(name)]
    sharding = ["loader", f'deal="{deal}"', *["dispatch=True"] * bool(settings.get("dispatch"))]
    sharding += ["even_batches=False"] * (settings.get("even_batches") is False)
    sharding += [f"seed={seed}"] * bool(seed and settings.get("shuffle"))
    lines += _call("loader = DataLoader(", loading) + _call("loader = tracereel.shard(", sharding)
    loop = ["for batch in loader:", "    train(batch)"]
    if len(cast.epochs) > 1:
        loop = [f"for epoch in range({len(cast.epochs)}):", *(f"    {line}" for line in loop)]
    return lines + loop if max(map(len, lines)) <= LINE_LENGTH else []


def _call(opening: str, arguments: list[str]) -> list[str]:
    lines = [opening + arguments[0]]
    for argument in arguments[1:]:
        if len(lines[-1]) + len(argument) + 3 <= LINE_LENGTH:
            lines[-1] += f", {argument}"
        else:
            lines[-1] += ","
            lines.append(f"    {argument}")
    lines[-1] += ")"
    return lines
