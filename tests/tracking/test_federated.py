from hyperprune.tracking.connection import connect
from hyperprune.tracking.delivery import deliver
from tracking.federated_folders import federated_run
from tracking.fixtures import models, runs


def test_a_variant_has_the_clients_figures_and_many_clients_cost_no_more_requests(run, uri, monkeypatch):
    plan = federated_run(run, names=[f"site {index}" for index in range(100)], own_budgets={3: 0.25})
    client = type(connect(uri))
    batches, log_batch = [], client.log_batch

    def counted(*arguments, **options):
        batches.append(None)
        return log_batch(*arguments, **options)

    monkeypatch.setattr(client, "log_batch", counted)
    receipt = deliver(run, plan, uri)
    assert receipt.problem is None
    assert len(batches) < 30
    assert len(runs(uri)) == 2 + 6  # the variants and their stages
    assert models(uri).keys() == set(receipt.run_ids.values())

    data = connect(uri).get_run(receipt.run_ids[plan.variants[1].folder]).data
    assert {
        name: value for name, value in data.metrics.items() if not name.startswith(("device", "size"))
    } == {
        **{"score": 88, "val_score": 89, "speedup": 1.25},
        **{"top1": 88, "top5": 99, "val_top1": 89, "macs": 1.6e6, "params": 40e3, "latency_ms": 1.6},
        **{"mean_client_top1": 91, "worst_client_top1": 88, "pooled_client_top1": 91.5},
        **{"val_mean_client_top1": 92, "mean_client_macs": 995_000},
        **{"bytes_sent": 1.234e9, "communication_seconds": 12.5, "examples": 360, "dense_latency_ms": 2},
    }
    assert sum(name.startswith("device") for name in data.metrics) == 200
    assert (data.metrics["device3/top1"], data.metrics["device3/macs"]) == (94, 5e5)
    assert data.params["federated.clients"] == "100"
