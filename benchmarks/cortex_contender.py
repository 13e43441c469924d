"""One measurement of one client, in a fresh process of that client's own environment. Prints JSON."""

import json
import resource
import statistics
import sys
import time
import urllib.request

CHUNK_BYTES = 60 << 20
who, what, *arguments = sys.argv[1:]


def peak_mib():
    # Unlike getrusage's, this peak does not start at that of the parent process.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def cpu_s():
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime


def imports():
    started = time.perf_counter()
    if who == "ours":
        import arctic_core.builtins
        import arctic_core.plugins

        arctic_core.plugins.losses()
        from huggingface_hub import hf_hub_download  # noqa: F401 (it reads a hub model's config)
    elif who == "sdk":
        from cortex_training import CortexTrainingClient, wire  # noqa: F401
    else:
        import arctic_platform.client.transports.cortex  # noqa: F401
    return {"s": time.perf_counter() - started, "mib": peak_mib()}


def codec(size_mib):
    count = int(size_mib) << 17
    if who == "ours":
        import numpy as np

        from arctic_core.transports.http.connection.rest import PIECE_BYTES
        from arctic_core.wire import chunks, frames

        value = {"x": np.arange(count)}

        def encode():
            pieces = chunks.split(frames.encode(value), "request_chunk", CHUNK_BYTES, "fwd-bwd")
            for part in (part for piece in pieces for part in piece):  # the one copy, as it is sent
                for start in range(0, len(part), PIECE_BYTES):
                    bytes(part[start : start + PIECE_BYTES])
            return pieces

        def decode(pieces):
            return frames.decode(chunks.join(pieces, "request_chunk"))[0]
    else:
        import torch

        wire = __import__("cortex_training.wire" if who == "sdk" else "arctic_platform.wire").wire
        torch.set_num_threads(1)
        value = {"x": torch.arange(count)}

        def encode():
            return wire.encode_byte_chunks(
                wire.dumps(value), kind="request", operation="fwd-bwd", max_bytes=CHUNK_BYTES
            )

        def decode(pieces):
            return wire.loads(wire.decode_byte_chunks(pieces, kind="request"))

    def best_of_two(work):
        times = []
        for _ in range(2):
            result = None
            started = cpu_s()
            result = work()
            times.append(cpu_s() - started)
        return min(times), result

    before = peak_mib()
    encode_s, pieces = best_of_two(encode)
    extra = (peak_mib() - before) / int(size_mib)
    pieces = [b"".join(piece) for piece in pieces] if who == "ours" else pieces
    decode_s, decoded = best_of_two(lambda: decode(pieces))
    assert (decoded["x"] == value["x"]).all()
    return {"encode_s": encode_s, "decode_s": decode_s, "extra": extra}


def connect(url, model):
    """Returns functions that take a step, make 512 concurrent one-prompt calls, and end the job."""
    prompts, params = [[index + 1, 5] for index in range(512)], {"max_tokens": 7}
    if who == "ours":
        from arctic_core import create_arctic_rl_client

        client = create_arctic_rl_client(
            {"model_name": model, "backend": "cortex", "cortex": {"base_url": url}}
        )
        client.reconnect_config()  # a shared client may step without a gradient of its own

        def generate():
            return [future.result() for future in [client.generate([prompt], params) for prompt in prompts]]

        return lambda rate: client.step(rate).result(), generate, client.shutdown

    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    from arctic_platform.client import ArcticClientConfig, ArcticRLClient, AsyncArcticRLClient, CortexConfig
    from cortex_training import CortexTrainingClient, SubJobConfig

    sdk, shape = CortexTrainingClient(url, "DB", "PUBLIC"), {"max_seq_len": 64, "n_gpus": 1}
    training = SubJobConfig.training_job(model, optimizer={"lr": 0.1}, train_batch_size=1, **shape)
    job = sdk.create_job([training, SubJobConfig.sampling_job(model, **shape)])
    sdk.wait_for_job(job)
    if who == "sdk":

        def generate():
            with ThreadPoolExecutor(len(prompts)) as pool:
                return list(
                    pool.map(
                        lambda prompt: sdk.poll_request(job, sdk.generate(job, [prompt], params)), prompts
                    )
                )

        return lambda rate: sdk.poll_request(job, sdk.step(job, rate)), generate, lambda: sdk.cancel_job(job)

    backend = CortexConfig(base_url=url, database="DB", schema="PUBLIC")
    jobs = {"training_job_id": f"{job}:training:0", "sampling_job_id": f"{job}:sampling:0"}
    config = ArcticClientConfig(model_name=model, training_gpus=1, sampling_gpus=1, backend=backend, **jobs)
    blocking, concurrent = ArcticRLClient(config), AsyncArcticRLClient(config)

    async def generate_all():
        replies = await asyncio.gather(*(concurrent.generate([prompt], params) for prompt in prompts))
        await concurrent.transport.aclose()
        return replies

    return blocking.step, lambda: asyncio.run(generate_all()), lambda: sdk.cancel_job(job)


def counts(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/counts") as reply:
        return json.load(reply)


def ops(url, model, *durations):
    step, generate, close = connect(url, model)
    results = {}
    for duration in durations:
        counts(url)
        times = []
        for _ in range(7):
            started = time.perf_counter()
            step(float(duration))
            times.append(time.perf_counter() - started)
        results[duration] = {
            "added_s": statistics.median(times) - float(duration),
            "polls_per_s": (counts(url)["polls"] - 1) / sum(times),  # n polls span n - 1 intervals
        }
    assert len(generate()) == 512
    results["generate_requests"] = counts(url)["requests"]
    close()
    return results


def upload(url, model):
    """256 rows in groups of 8, with prompts of 200 to 2,000 tokens and replies of 50 to 1,000."""
    import numpy as np

    from arctic_core import Sample, create_arctic_rl_client

    rng, samples = np.random.default_rng(0), []
    for _ in range(32):
        prompt = rng.integers(50_000, size=rng.integers(200, 2000))
        for _ in range(8):
            token_ids = np.concatenate([prompt, rng.integers(50_000, size=rng.integers(50, 1000))])
            mask = np.arange(len(token_ids)) >= len(prompt)
            samples.append(Sample(token_ids, mask, mask * rng.normal(), -rng.exponential(size=len(mask))))
    with create_arctic_rl_client(
        {"model_name": model, "backend": "cortex", "cortex": {"base_url": url}}
    ) as client:
        counts(url)
        client.fwd_bwd(samples).result()
        return {"mb": counts(url)["bytes"] / 1e6, "tokens": sum(map(len, samples))}


print(json.dumps({"imports": imports, "codec": codec, "ops": ops, "upload": upload}[what](*arguments)))
