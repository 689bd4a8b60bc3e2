"""Clients that the data names. Each image's first pixel tells its client."""

import logging

import numpy as np
import pytest

from data.samples import class_folders, save_image, whole
from hyperprune.config.federated import PartitionConfig
from hyperprune.data.info import SPLITS
from hyperprune.datasets.table import list_table
from hyperprune.errors import InputError
from hyperprune.plan.fingerprints import fingerprint

ANY, OWN, IID = PartitionConfig(), PartitionConfig(partition="own"), PartitionConfig(2, "iid")
SITES = {"Lima": ("cat", "dog"), "oslo2": ("dog", "eel"), "oslo10": ("cat", "eel")}


def sites(root, layout="{client}/{label}", splits=("",)):
    """Write five images for each client, split and class, and return them as a table's rows."""
    rows = []
    for level, (client, labels) in enumerate(SITES.items()):
        for split, label, number in [(s, name, n) for s in splits for name in labels for n in range(5)]:
            path = layout.format(client=client, split=split, label=label) + f"/{number}.png"
            save_image(root / path, np.array([[level, len(rows)], [0, 0]], np.uint8))
            rows.append(f"{path},{label},{client}\n")
    return "".join(rows)


def check(data, counts):
    assert data.info.classes == ["cat", "dog", "eel"]
    assert [client.name for client in data.info.clients] == list(SITES)
    for index, client in enumerate(data.info.clients):
        total, *given = counts[index]
        assert sum(client.counts.values()) == total and min(client.counts.values()) > 0
        assert [split for split in SPLITS if client.counts[split] == 10] == given
        for split in SPLITS:
            inputs, labels = whole(data.client(index), split)
            assert ((inputs[:, 0, 0, 0] * 255).round() == index).all()
            assert {data.info.classes[label] for label in labels} <= set(SITES[client.name])


@pytest.fixture
def table(tmp_path):
    rows = sites(tmp_path)

    def write(change=str, encoding="utf-8"):
        (tmp_path / "set.csv").write_text(change("path,label,client\n" + rows), encoding, newline="")
        return tmp_path / "set.csv"

    return write


@pytest.mark.parametrize(
    ("layout", "splits", "counts"),
    [
        ("{client}/{label}", [""], (10,)),
        ("{client}/{split}/{label}", ["train", "valid", "test"], (30, *SPLITS)),
        ("{client}/{split}/{label}", ["train", "val"], (20, "test")),
        ("{split}/{client}/{label}", ["train", "test"], (20, "test")),
    ],
)
def test_client_folders(prepare, tmp_path, caplog, layout, splits, counts):
    sites(tmp_path, layout, splits)
    with caplog.at_level(logging.INFO, "hyperprune"):
        check(prepare(tmp_path, partition=ANY), [counts] * 3)
    assert "read as 3 client folders" in caplog.text
    dealt = prepare(tmp_path, partition=IID).info
    assert dealt.classes == ["cat", "dog", "eel"] and len(dealt.clients) == 2


def test_each_client_holds_out_what_it_lacks(prepare, tmp_path):
    sites(tmp_path, "{client}/{split}/{label}", ["train", "val", "test"])
    for folder in ("Lima/test", "oslo2/val", "oslo2/test"):
        (tmp_path / folder).rename((tmp_path / folder).with_name("." + folder[-3:]))
    check(prepare(tmp_path, partition=OWN), [(20, "test"), (10,), (30, *SPLITS)])
    assert prepare(tmp_path, partition=OWN, limit=9).info.counts["train"] == 9


def test_folders_that_may_be_classes_are_not_guessed(prepare, tmp_path, caplog):
    class_folders(tmp_path, classes=["cat/manx", "cat/rex", "dog/pug", "dog/chow"])
    with pytest.raises(InputError, match=r"federated\.partition: .* clients or classes"):
        prepare(tmp_path, partition=ANY)
    assert prepare(tmp_path, partition=IID).info.classes == ["cat", "dog"]
    assert "Read as classes" in caplog.text
    assert [client.name for client in prepare(tmp_path, partition=OWN).info.clients] == ["cat", "dog"]
    (tmp_path / "cat").rename(tmp_path / "site_a")
    (tmp_path / "dog").rename(tmp_path / "Client 2")
    assert len(prepare(tmp_path, partition=ANY).info.classes) == 4


def test_class_folders_have_no_clients(prepare, tmp_path):
    class_folders(tmp_path, each=20)
    assert prepare(tmp_path, partition=PartitionConfig(2)).info.clients[1].name == "device1"
    with pytest.raises(InputError, match="names no clients"):
        prepare(tmp_path, partition=OWN)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("rome/notes.txt", r"clients are empty.*\n.*rome"),
        ("rome/1.png", r"clients are empty.*\n.*rome"),
        ("rome/test/cat/1.png", "rome: has test/ but no train/"),
        ("rome/cat/1.png", "'rome' has 1, and needs 4"),
    ],
)
def test_an_empty_client_is_named(prepare, tmp_path, file, message):
    sites(tmp_path)
    save_image(tmp_path / file, np.zeros((4, 4), np.uint8), format="PNG")
    with pytest.raises(InputError, match=message):
        prepare(tmp_path, partition=ANY)


def test_a_client_column(prepare, table):
    check(prepare(table(), partition=ANY), [(10,)] * 3)
    blank = table(lambda text: text.replace(",Lima", ","))
    assert prepare(blank).info.clients == []
    assert [client.name for client in prepare(blank, partition=IID).info.clients] == ["device0", "device1"]
    with pytest.raises(InputError, match=r"federated\.clients: is 4, and .* has 3 clients"):
        prepare(table(), partition=PartitionConfig(4))


@pytest.mark.parametrize("header", ["label,Client ID", "label,DEVICE", "Tier,site_name"])
def test_client_columns_as_people_save_them(table, header):
    plain = list_table(table(), ANY).clients
    saved = table(lambda text: text.replace("label,client", header).replace(",", " ;"), "utf-16")
    assert list_table(saved, ANY).clients == plain


def test_a_client_number_may_have_gained_decimals(table):
    saved = table(
        lambda text: text.replace(",Lima", ",7.0", 3).replace(",Lima", ",7").replace(",oslo2", ",07")
    )
    assert set(list_table(saved, ANY).clients.values()) == {"7", "07", "oslo10"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(",Lima", ",", 1), "line 2: has no client"),
        (lambda text: text.replace(",Lima", ",LIMA", 1), "line 3: the client 'Lima' is 'LIMA' on line 2"),
        (lambda text: text + "Lima/cat/0.png,cat,oslo2", "line 32: .* line 2, with another client"),
        (lambda text: "path,client\nLima/cat/0.png,Lima\n", "has no labels beside the clients"),
        (lambda text: text.replace("client", "notes"), "names no clients"),
        (lambda text: text.replace("\n", ",Client\n"), "two columns named 'client'"),
        (
            lambda text: (
                text.replace("\n", ",train\n").replace("t,train", "t,split").replace("a,train", "a,test")
            ),
            "no training images:\n  'Lima'",
        ),
    ],
)
def test_bad_client_columns_are_named(table, change, message):
    with pytest.raises(InputError, match=message):
        list_table(table(change), OWN)


def test_the_fingerprint_follows_the_clients_where_they_are_used(table, tmp_path):
    def prints(path):
        return [fingerprint("data.source", str(path), partition) for partition in (None, IID, ANY, OWN)]

    before, after = prints(table()), prints(table(lambda text: text.replace(",Lima", ",oslo2", 1)))
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, True, False, False]
    before = fingerprint("data.source", str(tmp_path), OWN)
    (tmp_path / "Lima/cat/0.png").rename(tmp_path / "oslo10/cat/9.png")
    assert fingerprint("data.source", str(tmp_path), OWN) != before
