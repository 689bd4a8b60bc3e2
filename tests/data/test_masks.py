"""Folders of pictures and masks, as people have them."""

import itertools
import json
import shutil
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps

from commands import unmanaged
from data.samples import noise, same, save_image, whole
from hyperprune.config.data import Columns, DataConfig
from hyperprune.config.federated import PartitionConfig
from hyperprune.data import Data
from hyperprune.data.geometry import Intake, other_sizes
from hyperprune.data.images import load_input
from hyperprune.data.prepare import prepare_data
from hyperprune.datasets.legend import read_legend
from hyperprune.errors import InputError
from hyperprune.plan.fingerprints import fingerprint

SIZE = (16, 24)
COLOURS = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0), *[(224, 224, 192)] * 253], np.uint8)


def mask_of(number, classes=3, size=SIZE):
    """Blocks of each class, which no flip or turn leaves as they are."""
    mask = np.zeros(size, np.uint8)
    mask[2:9, 1 + number % 5 : 12] = 1
    mask[10:15, 14:22] = classes - 1
    return mask


def write(root, folders=("train", "test"), each=4, classes=3, save=None, suffix=".png", layout="{}/{}"):
    """A picture's red band shows its mask. `layout` takes the folder, and then `images` or `masks`."""
    for folder, number in itertools.product(folders, range(each)):
        mask, picture = (
            mask_of(number, classes),
            noise(*SIZE, 3, seed=zlib.crc32(f"{folder}{number}".encode())),
        )
        picture[..., 0] = 50 * mask
        name = f"{folder.replace('/', '-')}{number}"
        save_image(root / layout.format(folder, "images").lstrip("/") / f"{name}.png", picture)
        path = root / layout.format(folder, "masks").lstrip("/") / f"{name}{suffix}"
        save_image(path, save(mask) if save else mask)
    return root


@pytest.fixture
def read(tmp_path_factory):
    def run(root, partition=None, intake=224, **settings):
        folder = tmp_path_factory.mktemp("prepared") / "data"
        config = DataConfig(source=str(root), **{"validation": 0} | settings)
        prepare_data(config, folder, intake, partition, task="segmentation")
        return Data(folder)

    return run


def agreement(data):
    """The share of all pixels whose label is what their picture shows."""
    pairs = [whole(data, split) for split, count in data.info.counts.items() if count]
    return torch.cat([(inputs[:, 0] * 255 / 50).round() == labels for inputs, labels in pairs]).float().mean()


def paletted(mask):
    image = Image.fromarray(mask)
    image.putpalette(COLOURS.tobytes())
    return image


def levels(*values, dtype=np.uint8):
    return np.array(values, dtype).take


FORMS = {  # the number of classes, how a mask is saved, and as what
    "indices": (3, None, ".png"),
    "upper case": (3, None, ".PNG"),
    "named _mask": (3, None, "_mask.png"),
    "palette": (3, paletted, ".png"),
    "palette bitmap": (3, paletted, ".bmp"),
    "16 bits": (3, levels(0, 1, 2, dtype=np.uint16), ".png"),
    "16 bits with gaps": (3, levels(0, 1000, 2000, dtype=np.uint16), ".tif"),
    "floats": (3, levels(0, 1, 2, dtype=np.float32), ".tif"),
    "grey as RGB": (3, lambda mask: Image.fromarray(mask).convert("RGB"), ".png"),
    "grey as RGBA": (3, lambda mask: Image.fromarray(mask).convert("RGBA"), ".png"),
    "grey levels": (3, levels(0, 100, 200), ".png"),
    "0 and 1": (2, None, ".png"),
    "0 and 255": (2, levels(0, 255), ".png"),
    "0 and 255 as GIF": (2, levels(0, 255), ".gif"),
    "0 and 65535": (2, levels(0, 65535, dtype=np.uint16), ".png"),
    "1 bit": (2, lambda mask: mask > 0, ".png"),
    "quantised": (2, lambda mask: Image.fromarray(mask * 255).quantize(2), ".png"),
    "red on black": (2, lambda mask: COLOURS[mask], ".png"),
    "black on nothing": (2, lambda mask: np.dstack([0 * mask] * 3 + [255 * mask]), ".png"),
    "white on nothing": (2, lambda mask: np.dstack([0 * mask + 255] * 3 + [255 * mask]), ".png"),
    "JPEG of 0 and 255": (2, lambda mask: Image.fromarray(mask * 255).convert("RGB"), ".jpg"),
}


@pytest.mark.parametrize("form", FORMS)
def test_masks_read_the_same_however_they_were_saved(tmp_path, read, form):
    classes, save, suffix = FORMS[form]
    data = read(write(tmp_path, classes=classes, save=save, suffix=suffix))
    assert len(data.info.classes) == classes and data.info.shape == (3, *SIZE)
    assert agreement(data) == 1


def blurred(mask):
    return Image.fromarray(mask).filter(ImageFilter.GaussianBlur(1))


def test_black_and_white_with_soft_edges_is_two_classes(tmp_path, read):
    data = read(write(tmp_path, classes=2, save=lambda mask: blurred(mask * 255)))
    assert data.info.classes == ["background", "foreground"] and agreement(data) > 0.97


@pytest.mark.parametrize(
    ("save", "suffix", "message"),
    [
        (None, ".jpg", "is a JPEG"),
        (levels(0, 128, 255), ".jpg", "is a JPEG"),
        (lambda mask: blurred(np.uint8([0, 128, 255])[mask]), ".png", "smoothed"),
        (lambda mask: COLOURS[mask], ".png", r"(?s)is in colour.*0 128 0.*classes.txt"),
        (levels(0, 128, 255), ".png", "data.ignore_index=none"),
        (levels(0, 1, 65535, dtype=np.uint16), ".png", "data.ignore_index=65535"),
        (levels(0, 1, -1, dtype=np.int32), ".tif", "data.ignore_index=-1"),
        (levels(0, 0.5, 1, dtype=np.float32), ".tif", "fractions"),
        (levels(0, 0, 0), ".png", "not two classes"),
    ],
)
def test_masks_that_leave_doubt_are_refused(tmp_path, read, save, suffix, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, save=save, suffix=suffix))


@pytest.mark.parametrize(
    ("save", "text", "ignore", "names", "expected"),
    [
        (levels(0, 1, 255), None, None, ["0", "1"], [0, 1, 255]),
        (levels(0, 1, 3), None, None, ["0", "1", "2", "3"], [0, 1, 3]),
        (levels(0, 128, 255), None, "none", ["0", "128", "255"], [0, 1, 2]),
        (levels(0, 128, 255), None, "255", ["0", "128"], [0, 1, 255]),
        (levels(0, 255, 128), None, "128", ["background", "foreground"], [0, 1, 255]),
        (levels(0, 128, 255), "a\nb\nc", None, list("abc"), [0, 1, 2]),
        (levels(0, 1, 255), "a\nb\nc", "none", list("abc"), [0, 1, 2]),
        (levels(0, 255, 255), "polyp", None, ["background", "polyp"], [0, 1, 1]),
        (levels(0, 1, -1, dtype=np.int32), "a\nb", "-1", list("ab"), [0, 1, 255]),
        (None, "a\nb\nc\nd", None, list("abcd"), [0, 1, 2]),
        (None, "a\nb", "2", list("ab"), [0, 1, 255]),
        (None, "a\nb", "0", list("ab"), [255, 0, 1]),
        (None, "Void\na\nb", "0", list("ab"), [255, 0, 1]),
        (levels(7, 3, 9), "7 b\n3 a\n9 void", None, list("ab"), [1, 0, 255]),
        (levels(0, 1, 255), "0 a\n1 b\n255 b", None, list("ab"), [0, 1, 1]),
        (lambda mask: COLOURS[mask], "0 128 0 a\n0 0 0 b\n128 0 0 c", None, list("abc"), [1, 2, 0]),
        (paletted, "a:0,128,0::\nb:0,0,0::\nc:128,0,0::", None, list("abc"), [1, 2, 0]),
    ],
)
def test_values_become_the_classes_that_are_meant(tmp_path, read, save, text, ignore, names, expected):
    write(tmp_path, save=save, suffix=".tif")
    if text:
        (tmp_path / "classes.txt").write_text(text)
    data = read(tmp_path, ignore_index=ignore)
    assert data.info.classes == names
    assert np.array_equal(whole(data, "test")[1][0], np.take(expected, mask_of(0)))


def test_255_is_decided_over_the_whole_set(tmp_path, read):
    save_image(write(tmp_path) / "test/masks/test0.png", mask_of(0, 2) * 255)
    assert whole(read(tmp_path), "test")[1][0].unique().tolist() == [0, 255]


def test_masks_of_0_and_1_beside_masks_of_0_and_255_are_refused(tmp_path, read):
    write(write(tmp_path, ["train"], classes=2), ["test"], classes=2, save=levels(0, 255))
    with pytest.raises(InputError, match="no mask has both"):
        read(tmp_path)


@pytest.mark.parametrize(
    "raw",
    [
        "sky\r\ncafé door\r\ncar\r\n\r\n".encode("utf-8-sig"),
        "sky\r\ncafé door\r\ncar".encode("utf-16"),
        "sky \r\n\r\ncafé door\t\r\ncar".encode("cp1252"),
        '# classes\nname\n"sky"\n"café door"\n"car"\n'.encode(),
        "__ignore__\nsky\ncafé door\ncar\n".encode(),
        "id,name\n0,sky\n1,café door\n2,car\n".encode(),
        '"id";"name"\n"0.0";"sky"\n"1.0";"café door"\n"2.0";"car"\n'.encode(),
        "0: sky\n1: café door\n2: car\n".encode(),
        "sky\t0\ncafé door\t1\ncar\t2\n".encode(),
    ],
)
def test_class_names_read_the_same_however_they_were_saved(tmp_path, raw):
    (tmp_path / "classes.txt").write_bytes(raw)
    legend = read_legend(tmp_path / "classes.txt")
    assert legend.names == ["sky", "café door", "car"] and legend.values in (None, [0, 1, 2])


def test_a_number_may_be_part_of_a_name(tmp_path):
    (tmp_path / "classes.txt").write_text("grade 1\ngrade 2\n")
    assert read_legend(tmp_path / "classes.txt")[1:] == (["grade 1", "grade 2"], None)


@pytest.mark.parametrize(
    ("layout", "folders", "settings", "counts"),
    [
        ("{}/{}", ["Training", "valid", "TEST"], {}, [4, 4, 4]),
        ("{1}/{0}", ["train", "val", "test"], {}, [4, 4, 4]),
        ("{1}/{0}", ["train/a", "train/b", "val/a"], {}, [8, 0, 4]),
        ("{1}/{0}", ["a/train", "b/train", "a/test"], {}, [8, 0, 4]),
        ("set/{}/{}", ["train", "test"], {}, [4, 0, 4]),
        ("{}/{}", ["a/train", "b/train", "a/test"], {}, [8, 0, 4]),
        ("{}/{}", ["old", "new", "other"], {"split_folders": ["old", "new"]}, [4, 0, 4]),
        ("{1}/{0}", ["old", "new", "other"], {"split_folders": ["old", "other", "new"]}, [4, 4, 4]),
    ],
)
def test_layouts(tmp_path, read, layout, folders, settings, counts):
    write(tmp_path, folders, layout=layout)
    for folder in [each for each in tmp_path.rglob("*") if each.name in ("images", "masks")]:
        for litter in ("Thumbs.db", ".DS_Store", "._train0.png", "desktop.ini"):
            (folder / litter).write_bytes(b"\0")
    data = read(tmp_path, **settings)
    assert list(data.info.counts.values()) == counts and agreement(data) == 1


def test_drawn_splits_each_have_a_rare_class_and_no_copies(tmp_path, read):
    write(tmp_path, [""], 30, classes=2)
    write(tmp_path, ["rare"], 3, layout="{1}/{0}")
    for kind in ("images", "masks"):
        shutil.copytree(tmp_path / kind, tmp_path / "again" / kind)
        (tmp_path / "again" / kind).rename(tmp_path / kind / "again")
    for seed in range(3):
        data = read(tmp_path, validation=0.1, split_seed=seed, limit=6)
        splits = [whole(data, split) for split in data.info.counts]
        assert data.info.counts["train"] == 6 and all((labels == 2).any() for _, labels in splits)
        pictures = [inputs.unique(dim=0) for inputs, _ in splits]
        assert len(torch.cat(pictures).unique(dim=0)) == sum(map(len, pictures))


def test_a_training_copy_of_a_test_picture_is_left_out(tmp_path, read):
    shutil.copy(write(tmp_path) / "test/images/test1.png", tmp_path / "train/images/train1.png")
    data = read(tmp_path)
    assert data.info.counts == {"train": 3, "val": 0, "test": 4} and agreement(data) == 1


FAULTS = {
    r"(?s)1 of 8 pictures have no mask.*train2.png": lambda root: (root / "train/masks/train2.png").unlink(),
    "train1.png is 24×16, and .*train1.png is 16×24": lambda root: save_image(
        root / "train/masks/train1.png", mask_of(0).T.copy()
    ),
    r"(?s)masks have the same stem.*test0.bmp": lambda root: save_image(
        root / "test/masks/test0.bmp", mask_of(0)
    ),
    r"(?s)pictures have the same stem.*test0.jpg": lambda root: save_image(
        root / "test/images/test0.jpg", mask_of(0)
    ),
    r"(?s)1 of 8 masks cannot be used.*test3.png": lambda root: (root / "test/masks/test3.png").write_text(
        ""
    ),
    r"(?s)in no training mask.*5, as in .*test1.png": lambda root: save_image(
        root / "test/masks/test1.png", mask_of(0, 6)
    ),
    r"(?s)classes.txt: has no class.*2, as in .*ignore_index=2": lambda root: (
        root / "classes.txt"
    ).write_text("a\nb"),
    "line 3: has the name 'a'": lambda root: (root / "classes.txt").write_text("a\nb\na"),
    "on one line": lambda root: (root / "classes.txt").write_text("a, b, c"),
    "test: has images/ and no masks/": lambda root: shutil.rmtree(root / "test/masks"),
    "test: has no images/ beside masks/": lambda root: shutil.rmtree(root / "test/images"),
    "cannot tell what extra/ is": lambda root: write(root, ["extra"]),
    "has test/ but no train/": lambda root: shutil.rmtree(root / "train"),
    "has pictures and masks of its own": lambda root: write(root, [""]),
    "test pictures .4. have no labelled pixels": lambda root: write(
        root, ["test"], save=levels(255, 255, 255)
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(tmp_path, read, message):
    FAULTS[message](write(tmp_path))
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_a_mask_without_a_picture_is_named(tmp_path, read, caplog):
    (write(tmp_path) / "train/images/train2.png").unlink()
    assert read(tmp_path).info.counts["train"] == 3 and "masks/train2.png" in caplog.text


@pytest.mark.parametrize("drawn_upright", [True, False])
def test_masks_of_pictures_that_exif_turns(tmp_path, read, drawn_upright):
    write(tmp_path)
    for number, orientation in enumerate((6, 3, 8)):
        (exif := Image.Exif())[0x0112] = orientation
        picture, mask = (tmp_path / f"train/{kind}/train{number}.png" for kind in ("images", "masks"))
        save_image(picture, np.array(Image.open(picture)), exif=exif)
        if drawn_upright:
            save_image(mask, np.array(ImageOps.exif_transpose(Image.open(picture)))[..., 0] // 50)
    assert agreement(read(tmp_path, image_size=[48, 48])) > 0.93


def test_pictures_of_any_size_and_kind_are_stretched_whole_with_their_masks(tmp_path, read):
    write(tmp_path)
    kinds = {0: noise(41, 31), 1: noise(21, 51).astype(np.uint16) * 257, 2: noise(71, 63, 3)}
    for number, picture in kinds.items():
        save_image(tmp_path / f"test/images/test{number}.png", picture)
        save_image(tmp_path / f"test/masks/test{number}.png", noise(*picture.shape[:2]) % 3)
    data = read(tmp_path, image_size=[12, 20])
    inputs, labels = whole(data, "test")
    for number, picture in kinds.items():
        rows, columns = (
            ((np.arange(new) + 0.5) * own / new).astype(int)
            for new, own in zip((12, 20), picture.shape, strict=False)
        )
        assert np.array_equal(labels[number], (noise(*picture.shape[:2]) % 3)[rows][:, columns])
        path = tmp_path / f"test/images/test{number}.png"
        assert torch.equal(inputs[number], load_input(path, data.info.preprocess, data.info.shape))
    assert np.array_equal(
        (inputs[2] * 255).round().permute(1, 2, 0),
        Image.fromarray(kinds[2]).resize((20, 12), Image.Resampling.BILINEAR),
    )


def test_the_size_is_the_datas_own_unless_that_is_large_or_the_model_has_one(tmp_path, read):
    info = read(write(tmp_path / "small")).info
    assert other_sizes(info, DataConfig(), Intake((224, 224))) == [(32, 32), (224, 224)]
    assert read(tmp_path / "small", intake=Intake((8, 8), True)).info.shape == (3, 8, 8)
    for number in range(3):
        mask = mask_of(number, size=(600, 1200))
        save_image(tmp_path / f"large/images/{number}.png", mask)
        save_image(tmp_path / f"large/masks/{number}.png", mask)
    info = read(tmp_path / "large").info
    assert info.shape == (1, 384, 768) and info.native_size == [600, 1200]


@pytest.mark.parametrize("holding", [{"cache_mb": 0}, {"cache_mb": 0, "store_mb": 0}])
def test_a_set_that_streams_gives_the_same_batches(tmp_path, read, holding):
    held, streamed = (read(write(tmp_path), image_size=12, **each) for each in ({}, holding))
    assert same(*(itertools.islice(data.feed(3, 0), 4) for data in (held, streamed)))
    assert same(held.batches("test", 3), streamed.batches("test", 3))


@pytest.mark.parametrize(
    ("layout", "folders"),
    [
        ("{}/{}", ["north", "south"]),
        ("{1}/{0}", ["north", "south"]),
        ("{}/{}", ["north/train", "north/test", "south"]),
        ("{}/{}", ["train/north", "train/south", "test/north"]),
    ],
)
def test_each_site_is_a_client(tmp_path, read, layout, folders):
    for folder in folders:
        write(tmp_path, [folder], 6, 2 + ("south" in folder), layout=layout)
    data = read(tmp_path, PartitionConfig(partition="own"), validation=0.1)
    assert [client.name for client in data.info.clients] == ["north", "south"]
    for index, client in enumerate(data.info.clients):
        for split in ("test", "val", "train"):
            inputs, labels = whole(data.client(index), split)
            assert torch.equal((inputs[:, 0] * 255 / 50).round().long(), labels) and labels.max() == 1 + index
        assert client.labels == labels.flatten().bincount(minlength=3).tolist()


@pytest.mark.parametrize("kind", ["iid", "dirichlet", "shards"])
def test_pooled_pictures_are_dealt_to_clients(tmp_path, read, kind):
    write(write(tmp_path, ["a"], 20, 2), ["b"], 20)
    data = read(tmp_path, PartitionConfig(2, kind))
    assert sum(data.info.counts.values()) == 40 and agreement(data) == 1
    assert np.sum([client.labels for client in data.info.clients], 0).tolist() == data.info.class_sizes


def test_a_client_without_labelled_test_pixels_is_named(tmp_path, read):
    write(tmp_path, ["north/train", "north/test", "south/train"])
    write(tmp_path, ["south/test"], save=lambda mask: np.full_like(mask, 255))
    with pytest.raises(InputError, match=r"test pictures of the client 'south', such as .* have no labelled"):
        read(tmp_path, PartitionConfig(partition="own"))


def test_own_clients_need_folders(tmp_path, read):
    with pytest.raises(InputError, match="names no clients"):
        read(write(tmp_path), PartitionConfig(partition="own"))


def test_the_key_follows_masks_and_names_and_not_the_place(tmp_path):
    def key(root):
        return fingerprint("data.source", str(root), columns=Columns(task="segmentation"))

    keys = [key(root := write(tmp_path / "set"))]
    save_image(root / "test/masks/test0.png", mask_of(1))
    keys.append(key(root))
    for text in ("a\nb\nc", "a\nc\nb"):
        (root / "classes.txt").write_text(text)
        keys.append(key(root))
    assert len(set(keys)) == 4 and key(root.rename(tmp_path / "moved")) == keys[-1]


@pytest.mark.slow
def test_the_chain_takes_sites_an_ignored_value_and_augmentations(tmp_path):
    write(tmp_path / "sites", ["north", "south"], 10, save=levels(0, 1, 9))
    (tmp_path / "mine.py").write_text(
        "from torchvision.transforms import v2\n"
        "turned = v2.RandomRotation(20)\n"
        "def mirrored(images): return images.flip(3)\n"
    )
    settings = (
        *("task=segmentation", "data.source=sites", "data.ignore_index=9", "federated.partition=own"),
        *("model.backbone=timm:test_resnet", "pretrain.epochs=1", "latency.runtime=pytorch"),
    )
    printed = unmanaged(*settings, "data.augment=[mine.py:mirrored]", cwd=tmp_path, until="prepare", status=2)
    assert "mine.py:mirrored moves the pictures and not their masks" in printed
    unmanaged(*settings, "data.augment=[crop,vflip,cutmix,mine.py:turned]", cwd=tmp_path, until="pretrain")
    info = json.loads(next(tmp_path.glob("results/*/prepare/data/data.json")).read_text())
    assert info["classes"] == ["0", "1"] and [each["name"] for each in info["clients"]] == ["north", "south"]
