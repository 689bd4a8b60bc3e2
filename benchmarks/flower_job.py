"""The Flower side of `federated.py`, which runs it: the same FedAvg job, on Flower's Message API.

Clients start from the same weights, draw the same batches and average their momentum too, so the loss should
match. An actor keeps its model, its optimiser and all clients' images between messages.

`run_simulation` stands in for `flwr run`. It is the same Ray engine, with messages passed in memory and no
SuperLink left running.
"""

import argparse
import json
import os
import statistics
import time
import traceback
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

# Flower and Ray read these when they are imported.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this keeps Ray on loopback

import ray
import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import Tensor

from federated import BATCH, FEW, LOCAL_STEPS, ROUND, SEED, WARM_ROUNDS, task_for
from hyperprune.data import Data
from hyperprune.engine.hardware import tune

client_app = ClientApp()


class Trainer:
    def __init__(self, folder: Path) -> None:
        self.data = Data(folder)
        task = task_for(self.data.info, FEW * BATCH)
        self.model, self.optimiser = task.module, task.optimisers["train"].core
        self.state = {name: t for name, t in self.model.state_dict().items() if t.is_floating_point()}
        weights = list(self.model.parameters())
        momentum = self.state["momentum"] = torch.zeros(sum(map(torch.numel, weights)))  # sent as one array
        for weight, part in zip(weights, momentum.split(list(map(torch.numel, weights))), strict=True):
            self.optimiser.state[weight]["momentum_buffer"] = part.as_strided(weight.shape, weight.stride())

    def train(self, client: int, first: int, state: dict[str, Tensor]) -> float:
        """The mean loss of a client's local steps, from its batch number `first`."""
        for name, tensor in self.state.items():
            tensor.copy_(state[name])
        feed, losses = self.data.client(client).feed(BATCH, SEED, "train", first), []
        for _ in range(LOCAL_STEPS):
            inputs, labels, _ = next(feed)
            loss = F.cross_entropy(self.model(inputs), labels)
            loss.backward()
            self.optimiser.step()
            self.optimiser.zero_grad()
            losses.append(loss.item())
        return statistics.fmean(losses)


@cache
def actors_trainer(folder: str, threads: int) -> Trainer:
    tune(threads)
    trainer = Trainer(Path(folder))
    for client in range(FEW):  # any of them may come to this actor later
        next(trainer.data.client(client).feed(BATCH, SEED))
    return trainer


@client_app.train()
def train(message: Message, context: Context) -> Message:
    config, client = message.content["config"], int(context.node_config["partition-id"])
    trainer = actors_trainer(config["folder"], config["threads"])
    first = (config["server-round"] - 1) * LOCAL_STEPS
    loss = trainer.train(client, first, message.content["arrays"].to_torch_state_dict())
    metrics = MetricRecord({"loss": loss, "num-examples": trainer.data.info.clients[client].counts["train"]})
    return Message(RecordDict({"arrays": ArrayRecord(trainer.state), "metrics": metrics}), reply_to=message)


def mean_loss(replies: list[RecordDict], weighted_by: str) -> MetricRecord:
    """FedAvg goes on without a client that fails, which would look like speed."""
    if len(replies) != FEW:
        raise RuntimeError(f"Only {len(replies)} of {FEW} clients answered.")
    return MetricRecord({"loss": statistics.fmean(reply["metrics"]["loss"] for reply in replies)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, kind in {"folder": Path, "output": Path, "rounds": int, "actors": int, "threads": int}.items():
        parser.add_argument(name, type=kind)
    args = parser.parse_args()
    tune(1)
    server_app, initial = ServerApp(), ArrayRecord(Trainer(args.folder).state)

    @server_app.main()
    def serve(grid: Grid, context: Context) -> None:
        strategy = FedAvg(
            fraction_evaluate=0, min_train_nodes=FEW, min_available_nodes=FEW, train_metrics_aggr_fn=mean_loss
        )
        ends: list[float] = []  # of each round, from round 0
        total = WARM_ROUNDS + args.rounds
        result = strategy.start(
            grid,
            initial,
            total,
            timeout=300,
            train_config=ConfigRecord({"folder": str(args.folder), "threads": args.threads}),
            evaluate_fn=lambda *_: ends.append(time.time()),  # only a clock
        )
        losses = [result.train_metrics_clientapp[n + 1]["loss"] for n in range(WARM_ROUNDS, total)]
        rate = args.rounds * ROUND / (ends[-1] - ends[WARM_ROUNDS])
        args.output.write_text(json.dumps({"rate": rate, "loss": statistics.fmean(losses), "ready": ends[1]}))

    # Even with the dashboard and usage statistics off, Ray's API server asks cloud metadata addresses
    # where it is running. The simulation does not need that server.
    with TemporaryDirectory() as scratch, patch("ray._private.node.Node.start_api_server"):
        os.environ["FLWR_HOME"] = scratch
        init = {
            "address": "local",
            "num_cpus": args.actors * args.threads,
            "num_gpus": 0,
            "include_dashboard": False,
            "_temp_dir": scratch,
        }
        backend = {"init_args": init, "client_resources": {"num_cpus": args.threads, "num_gpus": 0}}
        try:
            run_simulation(server_app, client_app, FEW, backend_config=backend)
        except BaseException:  # the server's thread would wait out every remaining round
            traceback.print_exc()
            ray.shutdown()
            os._exit(1)


if __name__ == "__main__":
    # Ray would send the functions of `__main__` by value, with an empty cache in every message.
    import flower_job

    flower_job.main()
