"""Paddle on two CPU ranks. test_paddle_ranks.py runs this, and reads the JSON that it leaves."""

import json
import os
import subprocess
import sys
from pathlib import Path

LIMIT = 0.5
ENDPOINTS = ["127.0.0.1:6170", "127.0.0.1:6171"]  # in a network that nothing else uses


def launch(folder):
    common = {
        "PADDLE_TRAINERS_NUM": "2",
        "PADDLE_MASTER": ENDPOINTS[0],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(ENDPOINTS),
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "6170",
    }
    for rank, endpoint in enumerate(ENDPOINTS):
        own = {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint}
        command = [sys.executable, "-P", __file__, folder, str(rank)]
        subprocess.Popen(command, env={**os.environ, **common, **own})
    return any(os.wait()[1] for _ in ENDPOINTS)


def train(mode, clip_of, rank, spoilt=False):
    """One step of SGD on four rows, of which each data-parallel rank has two."""
    import numpy as np
    import paddle
    from paddle.distributed import fleet

    random = np.random.default_rng(0)
    rows = paddle.to_tensor(random.standard_normal((4, 4), np.float32))
    layers = [paddle.nn.Linear(4, 4) for _ in range(2)]
    for parameter in (p for layer in layers for p in layer.parameters()):
        parameter.set_value(random.standard_normal(parameter.shape, np.float32))
    if spoilt and rank == 1:
        rows = rows * np.nan

    network = model = paddle.nn.Sequential(*layers)
    hybrid = mode.endswith("_degree")
    fleet.base.topology._HYBRID_PARALLEL_GROUP = None  # or Fleet keeps the last case's
    if hybrid:
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1, mode: 2}
        fleet.init(is_collective=True, strategy=strategy)
    # Fleet's wrappers for these two need an accelerator, and its optimizer does not. So each rank
    # runs the whole network on all rows, and hands the optimizer its own part.
    if mode == "pp_degree":
        model = layers[rank]
    elif mode == "mp_degree":
        model = fleet.meta_parallel.ColumnParallelLinear(4, 4, gather_output=False)
    elif mode == "expert":
        layers[0].weight.no_sync = True

    clip, parameters = clip_of(model), model.parameters()
    optimizer = paddle.optimizer.SGD(1.0, parameters, grad_clip=clip)
    if hybrid:
        optimizer = fleet.distributed_optimizer(optimizer)
    if mode not in ("alone", "pp_degree", "mp_degree"):
        network = fleet.distributed_model(model) if hybrid else paddle.DataParallel(model)
        rows = rows[2 * rank : 2 * rank + 2]

    before, result = [p.numpy() for p in parameters], {}
    network(rows).square().mean().backward()
    try:
        optimizer.step()
    except ValueError as error:
        result["error"] = str(error)
    if report := getattr(clip, "report", None):
        result["report"] = report.as_dict()
    steps = [(old - p.numpy()).ravel() for old, p in zip(before, parameters, strict=True)]
    return {**result, "step": np.concatenate(steps).tolist()}


def serve(folder, rank):
    import paddle

    from gradgate.paddle import ClipGradByGlobalNorm, Clipper

    def clipper(model):
        return Clipper(LIMIT, on_nonfinite="skip", model=model)

    paddle.distributed.init_parallel_env()
    results = {"unclipped": train("alone", lambda _: None, rank)}
    for mode in (
        "DataParallel",
        "dp_degree",
        "sharding_degree",
        "mp_degree",
        "expert",
        "pp_degree",
    ):
        results[f"Clipper {mode}"] = train(mode, clipper, rank)
    for mode in ("DataParallel", "dp_degree", "sharding_degree", "pp_degree"):
        results[f"drop-in {mode}"] = train(mode, lambda _: ClipGradByGlobalNorm(LIMIT), rank)
    results["spoilt"] = train("DataParallel", clipper, rank, spoilt=True)
    Path(folder, f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    sys.exit(serve(sys.argv[1], int(sys.argv[2])) if sys.argv[2:] else launch(sys.argv[1]))
