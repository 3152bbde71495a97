"""miniImageNet and CIFAR-FS."""

import csv
import pickle

import chex
import numpy as np
import pytest
from helpers import KEY, benchmark_of, png, results_of, write_files

import metadeconf as md
from experiments import cifar_fs as cifar_experiment
from experiments import miniimagenet as experiment
from experiments.datasets import cifar_fs, miniimagenet

pytestmark = pytest.mark.usefixtures("small_pretraining_batches")

TRAIN = sorted(name for names in miniimagenet.LABEL_SETS for name in names)
SPLITS = {"train": TRAIN, "val": [f"v{n}" for n in range(5)], "test": [f"t{n}" for n in range(5)]}
NAMES = np.concatenate(list(SPLITS.values()))
NUMBER = {name: number for number, name in enumerate(NAMES.tolist())}


def image(name, copy, shape=miniimagenet.SHAPE):
    """Red tells the class, and green the copy."""
    return np.full(shape, (NUMBER[name], 100 * copy, 0), np.uint8)


def examples(names):
    return [(name, copy) for copy in range(2) for name in names]


def as_lists():
    files = {f"{split}.csv": "filename,label\n" for split in SPLITS}
    for split, names in SPLITS.items():
        for name, copy in examples(names):
            files[f"{split}.csv"] += f"{name}0{copy}.jpg,{name}\n"
            files[f"images/{name}0{copy}.jpg"] = png(image(name, copy, (9, 12, 3)))
    return files


def as_caches():
    return {
        f"mini-imagenet-cache-{split.replace('val', 'validation')}.pkl": pickle.dumps(
            {
                "image_data": np.stack([image(*example) for example in examples(names)]),
                "class_dict": {name: [n, n + len(names)] for n, name in enumerate(names)},
            }
        )
        for split, names in SPLITS.items()
    }


def as_category_splits():
    return {
        f"miniImageNet_category_split_{split.replace('train', 'train_phase_train')}.pickle": (
            pickle.dumps(
                {
                    b"data": np.stack([image(*example) for example in examples(names)]),
                    b"labels": [NUMBER[name] for name, _ in examples(names)],
                    b"catname2label": {name.encode(): NUMBER[name] for name in names},
                },
                protocol=2,
            )
        )
        for split, names in SPLITS.items()
    }


@pytest.mark.parametrize("form", [as_lists, as_caches, as_category_splits])
def test_each_form_gives_each_image_its_class_and_split(form, tmp_path, capsys):
    images, classes, splits = miniimagenet.load(write_files(tmp_path, form()))
    chex.assert_shape(images, (148, 84, 84, 3))
    assert "128 / 10 / 10 training / validation / test images, not" in capsys.readouterr().err
    assert images.dtype == np.uint8
    assert len(np.unique(images[:, 40, 40], axis=0)) == 148
    np.testing.assert_array_equal(NAMES[images[:, 40, 40, 0]], classes)
    assert [names.tolist() for names in splits] == list(SPLITS.values())


@pytest.mark.parametrize(
    ("form", "name", "content", "message"),
    [
        (as_lists, "val.csv", None, "has no val.csv"),
        (as_lists, "train.csv", None, "no form of miniImageNet"),
        (as_lists, "images/t101.jpg", None, r"Line 8 of .*test\.csv lists 't101.jpg'"),
        (as_lists, "images/t101.jpg", png(image("t1", 0))[:60], r"t101\.jpg is not a readable"),
        (as_lists, "val.csv", "filename,label\nt000.jpg,v0", "again, under another label"),
        (as_caches, "mini-imagenet-cache-test.pkl", pickle.dumps([]), "not a dict with image_data"),
        (
            as_caches,
            "mini-imagenet-cache-test.pkl",
            pickle.dumps({"image_data": np.zeros((1, 3, 84, 84)), "class_dict": {}}),
            r"\[1, 3, 84, 84\]; expected \[any, 84, 84, 3\]",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_layout(form, name, content, message, tmp_path):
    files = {key: value for key, value in (form() | {name: content}).items() if value is not None}
    with pytest.raises(md.InputError, match=rf"{message}.*\nExpected: train\.csv"):
        miniimagenet.load(write_files(tmp_path, files))


@pytest.mark.parametrize("labels", ["fixed", "shuffled"])
def test_tasks_keep_to_their_split_and_fixed_labels_to_the_papers_sets(labels, tmp_path):
    folder, flags = write_files(tmp_path, as_caches()), ["--queries=1", "--regularizers=none"]
    built = benchmark_of(experiment, f"--data_dir={folder}", f"--labels={labels}", *flags)
    for sampler, names in zip(
        (built.test, built.validation, built.train), reversed(SPLITS.values()), strict=True
    ):
        drawn = NAMES[sampler.sample(KEY, 150).query.x[:, :, 0, 0, 0]]
        assert set(drawn.ravel()) == set(names)
    as_published = list(map(set, drawn.T)) == list(map(set, miniimagenet.LABEL_SETS))
    assert as_published == (labels == "fixed")


@pytest.mark.slow
def test_miniimagenet_runs_end_to_end(tmp_path):
    folder = write_files(tmp_path / "data", as_lists())
    flags = ["--flagfile=experiments/flagfiles/miniimagenet_paper.cfg", "--classifier_steps=1"]
    results = results_of(experiment, folder, tmp_path / "run", *flags)
    assert "the paper's label sets, 64 / 5 / 5" in results["description"]
    assert 0 <= results["test"]["mean"] <= 1


def test_the_label_sets_are_the_published_training_classes(real_data):
    with real_data("miniimagenet/train.csv").open() as file:
        assert sorted({row["label"] for row in csv.DictReader(file)}) == TRAIN
    assert list(map(len, miniimagenet.LABEL_SETS)) == [13, 13, 13, 13, 12]


def cifar_files(held_out_seed=0, folders=True):
    splits = {"train": "ant bee cat", "val": "otter sea", "test": "fox man"}
    return {
        f"{split if folders else 'data'}/{name}/{copy}.png": png(
            np.random.default_rng([copy, ord(name[0]), held_out_seed * (split != "train")])
            .integers(256, size=cifar_fs.SHAPE)
            .astype(np.uint8)
        )
        for split, names in splits.items()
        for name in names.split()
        for copy in range(4)
    }


def test_cifar_without_split_folders_gets_the_published_split(tmp_path):
    split, flat = (
        cifar_fs.load(write_files(tmp_path / str(folders), cifar_files(folders=folders)))
        for folders in (True, False)
    )
    np.testing.assert_equal(flat[2], split[2])


def test_a_class_in_two_splits_is_refused(tmp_path):
    files = cifar_files()
    folder = write_files(tmp_path, files | {"test/bee/9.png": files["test/fox/0.png"]})
    with pytest.raises(md.InputError, match=r"has the class bee in two splits.*\nExpected: "):
        benchmark_of(cifar_experiment, f"--data_dir={folder}", "--ways=2")


@pytest.mark.parametrize("method", ["bins", "ifsl"])
@pytest.mark.slow
def test_held_out_images_shape_neither_bins_nor_the_pretrained_classifier(method, tmp_path):
    def fitted(seed):
        folder = write_files(tmp_path / str(seed), cifar_files(seed))
        flags = ["--ways=2", "--bins=2", "--classifier_steps=1", f"--regularizers={method}"]
        built = benchmark_of(cifar_experiment, f"--data_dir={folder}", *flags)
        return (
            built.train.sample(KEY, 20).query.bins
            if method == "bins"
            else built.learner.model.learned
        )

    chex.assert_trees_all_equal(fitted(1), fitted(2))


def test_the_real_cifar_fs_has_the_published_split(real_data):
    images, classes, splits = cifar_fs.load(real_data("cifar_fs"))
    chex.assert_shape(images, (None, 32, 32, 3))
    assert list(map(len, splits)) == [64, 16, 20]
    in_split = splits.examples(classes, "class")
    np.testing.assert_array_equal(np.argmax(in_split, axis=0), cifar_fs.published_folds(classes))
