"""The examples that `--help` ends with."""

_DEMO = ("A short demo on digits", "run demo")
_PHOTOS = (
    "Your photos, in a folder for each class, on a pretrained network made three times as fast",
    "run data.source=photos model.name=timm:resnet18.a1_in1k model.weights=pretrained \\\n"
    "      search.budgets=speedup=3x",
)
_PREDICT = ("Label pictures with the recommended network", "predict results/demo/best photos")
_EXAMPLES = {
    "hyperprune": (_DEMO, _PHOTOS, _PREDICT),
    "run": (
        _DEMO,
        _PHOTOS,
        (
            "Your trained network as it is, in a file of at most 2 MB",
            "run data.source=photos model.name=net.py:build model.weights=net.pt \\\n"
            "      pretrain.epochs=0 search.budgets=size=2MB",
        ),
        ("Check the settings, and estimate the time and the disk", "run my.yaml -- --until prepare"),
        ("On a cluster", "run my.yaml --profile slurm"),
    ),
    "inspect": (("What can be cut from a ResNet-18", "inspect torchvision:resnet18 --input 3x224x224"),),
    "profile": (("On the device that will serve", "profile results/demo/seed0/dense/pretrain"),),
    "predict": (
        _PREDICT,
        ("The three likeliest classes", "predict results/demo/best photo.jpg --top 3"),
        (
            "A detector's boxes, and the pictures with them drawn",
            "predict results/cells/best photos --threshold 0.3 --output found",
        ),
    ),
    "ui": (("Compare the variants of a run", "ui results/demo"),),
    "clean": (("In all runs", "clean results"),),
}


def examples(command: str) -> str:
    return "examples:\n" + "\n\n".join(
        f"  # {about}\n  hyperprune {line}" for about, line in _EXAMPLES[command]
    )
